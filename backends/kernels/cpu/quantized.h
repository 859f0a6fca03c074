// These functions multiply by quantized weights.
//
// With float inputs, codes are widened in registers and each group adds
// scale * (sum of x * code - zero * sum of x), in order of group. With paired inputs it is the same
// for x rounded to bfloat16. With int8 inputs the sum is an exact integer. Either way an output's
// bits depend on its own row alone.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_QUANTIZED_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_QUANTIZED_H_

#include <cstdint>
#include <span>
#include <vector>

#include "backends/kernels/cpu/fetch_queue.h"
#include "backends/kernels/cpu/linear_plan.h"
#include "backends/kernels/cpu/packed_weight.h"

namespace loraplex::cpu {

// Rounds x * smooth to int8 and returns the scale, which is NaN if x is not finite.
float QuantizeRow(const InputForm& form, std::span<const float> x, int8_t* codes);

// Int8Inputs are the rows of `x` as the caller has quantized them. If it has not, `codes` is null.
struct Int8Inputs {
  Rows<float> x;
  Rows<int8_t> codes;
  const float* scales = nullptr;
};

// PreparedInputs hold a plan's rows as each part of a weight needs them, unless its coding is
// kFloat. A caller calls Reset and then Fill for each run and gap, and reuses the object to keep
// its memory.
class PreparedInputs {
 public:
  struct Row {
    // These are floats in the panels' order. With paired inputs or kIntegers, each has the bits of
    // several inputs instead.
    const float* values = nullptr;
    // This has each group's sum of the floats, or the codes' scale.
    const float* totals = nullptr;
  };

  // Makes room for the plan's rows. The arguments must last until the product is done.
  void Reset(const LinearPlan& plan, const PackedWeight& weight, const Int8Inputs& given);
  // Prepares the rows of a run or a gap. Threads may fill different ones at once.
  void Fill(const LinearPlan::Run& run);

  const Row* rows(const LinearPlan::Block& block, int64_t part) const {
    return &rows_[part * row_count_ + block.first];
  }

  // Returns the product of a block's rows with `panels` panels, whose rows of codes start at `w`,
  // for a weight that has a TileLoop.
  TileProduct ForTiles(const LinearPlan::Block& block, int64_t part, const void* w, int64_t panels,
                       float* sums, int64_t sums_stride) const;

 private:
  // Prepares one row in the room at `values`.
  Row Prepare(const float* x, const InputForm* form, float* values) const;

  const LinearPlan* plan_ = nullptr;
  const PackedWeight* weight_ = nullptr;
  Int8Inputs given_;
  int64_t row_count_ = 0;
  int64_t value_floats_ = 0;
  int64_t row_floats_ = 0;
  std::vector<Row> rows_;
  std::vector<float> storage_;
  // This is the first cache line of storage_.
  float* room_ = nullptr;
};

// Writes sums[block's rows, panels * columns of a panel] = x W^T, from panel `first_panel` of the
// part on. `sums` must have room for kBlockRows rows.
void MultiplyQuantized(const PackedWeight& weight, const PreparedInputs& inputs,
                       const LinearPlan::Block& block, int64_t part, int64_t first_panel,
                       int64_t panels, float* sums, int64_t sums_stride, FetchQueue& queue);

// Writes one row of W as floats, for an embedding. The coding must not be kIntegers.
void DequantizeOutput(Coding coding, const PackedMatrix& matrix, int64_t output, float* out);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_QUANTIZED_H_
