#ifndef LORAPLEX_BACKENDS_LAYERS_SCRATCH_H_
#define LORAPLEX_BACKENDS_LAYERS_SCRATCH_H_

#include <cstdint>
#include <span>
#include <vector>

#include "ATen/core/Tensor.h"
#include "backends/kernels/records.h"

namespace loraplex {

// Scratch holds tensors that are reused from layer to layer and step to step, so that steps do not
// allocate.
class Scratch {
 public:
  // A Scope gives back, when it ends, what was taken during its life.
  class Scope {
   public:
    explicit Scope(Scratch& scratch) : scratch_(scratch), taken_(scratch.taken_) {}
    Scope(const Scope&) = delete;
    ~Scope() { scratch_.taken_ = taken_; }

   private:
    Scratch& scratch_;
    size_t taken_;
  };

  explicit Scratch(at::TensorOptions activations) : activations_(activations) {}

  // The tensor is contiguous and uninitialized, and in the activations' dtype unless another is
  // given.
  at::Tensor Take(at::IntArrayRef sizes);
  at::Tensor Take(at::IntArrayRef sizes, at::ScalarType dtype);
  // Returns a copy on the device.
  at::Tensor Upload(std::span<const int32_t> values);
  // Returns room for the records of mixes at one site. They are all empty between operations.
  std::vector<LoraRecord>& mix_records() { return mix_records_; }

 private:
  at::TensorOptions activations_;
  std::vector<LoraRecord> mix_records_;
  // For each place in the stack, a tensor of each dtype that was asked for there.
  std::vector<std::vector<at::Tensor>> stack_;
  size_t taken_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_SCRATCH_H_
