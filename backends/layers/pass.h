#ifndef LORAPLEX_BACKENDS_LAYERS_PASS_H_
#define LORAPLEX_BACKENDS_LAYERS_PASS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "backends/checkpoint/slices.h"
#include "backends/kernels/kernels.h"

namespace loraplex {

class Adapter;
class InputPeaks;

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

// What layers need to run on a set of rows, besides the rows.
struct Pass {
  Kernels& kernels;
  Scratch& scratch;
  // The step's adapters, which all indices count in. With none, the row fields are all empty.
  std::span<const Adapter* const> adapters;
  ExpertUse* expert_use = nullptr;
  // Whether kernels are to take the segment form. The gather form has static shapes.
  bool long_runs = false;
  // Set while calibrating.
  InputPeaks* peaks = nullptr;

  // Each row's adapter or -1: on the host, on the device, and as runs.
  std::vector<int32_t> row_adapters;
  at::Tensor indices;
  std::vector<RowSegment> segments;

  // Sets those three. `indices` is taken from scratch memory, as it is for the two below.
  void AssignAdapters(std::vector<int32_t> of_rows);

  // The pass for some of these rows.
  Pass Select(std::span<const int32_t> rows) const;
  Pass Narrow(Range rows) const;

  // Covers rows [0, count) with calls of visit(range, value), in order. The value is what
  // pick(adapter) gives, or `plain` for rows with no adapter. Neighbours with that value are
  // merged.
  template <typename Value, typename Pick, typename Visit>
  void ForEachVariant(int64_t count, const Value& plain, const Pick& pick,
                      const Visit& visit) const {
    int64_t done = 0;
    for (const RowSegment& segment : segments) {
      const Value value = pick(*adapters[segment.adapter]);
      if (value == plain) continue;
      if (done < segment.first_row) visit(Range{done, segment.first_row}, plain);
      done = segment.first_row + segment.num_rows;
      visit(Range{segment.first_row, done}, value);
    }
    if (done < count) visit(Range{done, count}, plain);
  }
};

// Views of a matrix. An undefined one stays so.
at::Tensor Rows(const at::Tensor& matrix, Range range);
at::Tensor Columns(const at::Tensor& matrix, Range range);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_PASS_H_
