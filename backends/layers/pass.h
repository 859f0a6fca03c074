#ifndef LORAPLEX_BACKENDS_LAYERS_PASS_H_
#define LORAPLEX_BACKENDS_LAYERS_PASS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "backends/kernels/kernels.h"
#include "backends/models/slices.h"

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
  // Room for the records of mixes at one site. They are all empty between operations.
  std::vector<LoraRecord>& mix_records() { return mix_records_; }

 private:
  at::TensorOptions activations_;
  std::vector<LoraRecord> mix_records_;
  // For each place in the stack, a tensor of each dtype that was asked for there.
  std::vector<std::vector<at::Tensor>> stack_;
  size_t taken_ = 0;
};

// Counts the distinct experts that the layers of a step run, without waiting for the device.
class ExpertUse {
 public:
  // `picks` are one layer's, each below `experts`.
  void Add(const at::Tensor& picks, int64_t experts);
  // The mean over the layers: a float32 scalar on the device, or undefined if there were none.
  at::Tensor Mean() const;

 private:
  // Numbered through all layers.
  std::vector<at::Tensor> picks_;
  int64_t experts_ = 0;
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
  // By site, in a step that is staged on a device. They then stand for the adapters' records.
  std::span<const DeviceTable> device_tables;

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
