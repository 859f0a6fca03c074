#ifndef LORAPLEX_BACKENDS_LAYERS_PASS_H_
#define LORAPLEX_BACKENDS_LAYERS_PASS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "backends/kernels/kernels.h"

namespace loraplex {

class Adapter;

// Tensors that are reused from layer to layer and step to step, so that steps do not allocate.
class Scratch {
 public:
  // Gives back, when it ends, what was taken during its life.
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

  // Contiguous and uninitialized, in the activations' dtype unless another is given.
  at::Tensor Take(at::IntArrayRef sizes);
  at::Tensor Take(at::IntArrayRef sizes, at::ScalarType dtype);
  // A copy on the device.
  at::Tensor Upload(std::span<const int32_t> values);

 private:
  at::TensorOptions activations_;
  // For each place in the stack, a tensor of each dtype that was asked for there.
  std::vector<std::vector<at::Tensor>> stack_;
  size_t taken_ = 0;
};

// How many distinct experts the layers of a step ran.
struct ExpertUse {
  int64_t layers = 0;
  // A scalar on the device, once a layer has run.
  at::Tensor touched;
};

// What layers need to run on a set of rows, besides the rows. Cheap to copy.
struct Pass {
  Kernels& kernels;
  Scratch& scratch;
  // The step's adapters, which `indices` and `segments` count in.
  std::span<const Adapter* const> adapters;
  // int32, each row's adapter or -1. Defined whenever there are adapters.
  at::Tensor indices;
  // The same as runs, where rows come in long runs. Otherwise empty.
  std::span<const RowSegment> segments;
  ExpertUse* expert_use = nullptr;

  // The pass for some of these rows. `rows` is int32.
  Pass Select(const at::Tensor& rows) const;
  Pass Narrow(int64_t first, int64_t count) const;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_PASS_H_
