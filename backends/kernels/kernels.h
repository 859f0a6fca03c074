#ifndef LORAPLEX_BACKENDS_KERNELS_KERNELS_H_
#define LORAPLEX_BACKENDS_KERNELS_KERNELS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ATen/core/Tensor.h"
#include "backends/kernels/matrix.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex {

// A Weight is the matrices of one linear operation, packed as the kernels that made it chose. Each
// expert (a dense layer has one) has the same parts, such as q, k and v, whose outputs lie side by
// side.
class Weight {
 public:
  struct Shape {
    int64_t experts = 1;
    int64_t inputs = 0;
    std::vector<int64_t> part_outputs;
  };

  virtual ~Weight() = default;

  const Shape& shape() const { return shape_; }
  int64_t parts() const { return std::ssize(shape_.part_outputs); }
  virtual int64_t bytes() const = 0;
  // Whether it quantizes its input, and in the same way for all its matrices.
  bool takes_int8() const { return takes_int8_; }

 protected:
  Weight(std::span<const Matrix> matrices, int64_t parts);

 private:
  Shape shape_;
  bool takes_int8_ = true;
};

// LoraMatrices are what PackLora makes a LoraRecord from. They are CPU tensors with any strides,
// and undefined where absent.
struct LoraMatrices {
  at::Tensor a;  // Shaped as LoraRecord::a.
  at::Tensor b;  // [outputs, rank]
  float scale = 0;
  at::Tensor gain;
  at::Tensor offset;
};

struct PackedLora {
  // All the records point into this one allocation.
  at::Tensor storage;
  std::vector<LoraRecord> records;
};

// A DeviceTable is an Adapters::table that is in a device's own memory, with its records.
struct DeviceTable {
  const LoraRecord* const* entries = nullptr;
  // No record has a larger rank, summed over its chain.
  int32_t max_rank = 0;
};

// Adapters says which adapters change a linear operation, and on which rows.
struct Adapters {
  // For each of the step's adapters, this has its records for this weight, indexed as the weight's
  // matrices are, or null. If it is empty, no adapter code runs.
  std::span<const LoraRecord* const> table;
  // Rows find their adapters in one of two forms. In the gather form this is defined, and holds an
  // int32 index into `table` for each row, or -1.
  at::Tensor indices;
  // In the segment form these hold runs of rows, in order.
  std::span<const RowSegment> segments;
  // This takes the place of `table` in a step that is staged on a device. `indices` is then
  // defined, and any `segments` say that runs are long.
  DeviceTable device_table;
};

struct LinearInput {
  at::Tensor x;
  // For a weight with experts, this is each token's picks, as int32 [tokens, slots]. Output row
  // `token * slots + slot` is that pair's, and is zero if the weight does not hold expert
  // `first_expert + e`. `x` has a row for each token or for each pair. Adapters are in gather form,
  // by token.
  at::Tensor experts;
  int64_t first_expert = 0;
  // These are what Kernels::Quantize made of `x` for this weight. Without them, a weight that needs
  // int8 quantizes `x` itself. LoRA always reads `x`.
  at::Tensor codes;
  at::Tensor scales;
  // Whether the operation before had the same `experts`, and a weight that holds the same ones.
  bool same_experts = false;
};

// A FollowingNorm is the RmsNorm of a linear operation's whole output rows, offered to the kernel
// that writes them.
struct FollowingNorm {
  const at::Tensor& weight;
  float epsilon = 0;
  // This may be the input of an earlier operation, but not of this one.
  const at::Tensor& out;
  // A kernel that takes the offer sets this.
  bool done = false;
};

// An Epilogue is what a linear operation does to its product, which includes the adapter's change:
//   out = residual + scale * row_scale * activation(product + bias)
// Its tensors are optional.
struct Epilogue {
  at::Tensor bias;  // float32, for all parts' outputs.
  Activation activation = Activation::kNone;
  at::Tensor gate;       // Shaped as `out`.
  at::Tensor row_scale;  // float32, contiguous, one for each row of `out`.
  float scale = 1;
  at::Tensor residual;  // Shaped as `out`, and may be `out` itself.
  const ColumnsCallback* columns_done = nullptr;
  FollowingNorm* norm = nullptr;
};

// A KvCache holds one layer's keys and values.
struct KvCache {
  HeadShape shape;
  // The first dimension counts blocks. The rest is the kernels' choice.
  at::Tensor blocks;
  // This is the layer's cache group, and so the index of its table in StepPlan::block_tables.
  int32_t group = 0;
};

// A Rotation holds what each row's position does to its queries and keys. Both tensors are float32
// with a row for each of the plan's, at any stride.
struct Rotation {
  // A row holds n cosines and then n sines. Elements i and n + i of each head turn together, and
  // those from 2n on stay as they are. n is at most half a head, and may be 0.
  at::Tensor angles;
  // This has one column, which multiplies the row's queries after they have turned. It is optional.
  at::Tensor query_scales;
};

// Kernels do all the arithmetic of a model. Matrices have contiguous rows, at any stride.
// Activations are as activations() says, except that logits are float32. Outputs are allocated by
// the caller.
//
// One thread runs steps; const methods may be called beside it. Methods may throw LibTorch's
// exceptions.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual std::string name() const = 0;
  // Returns the dtype of weights, adapters and KV.
  virtual at::ScalarType dtype() const = 0;
  virtual at::TensorOptions activations() const = 0;

  // Takes `parts` matrices for each expert, which must be Alike. Quantized ones stay so in memory.
  virtual std::unique_ptr<Weight> PackWeight(std::span<const Matrix> matrices, int64_t parts) = 0;
  // Does the same for one float matrix that belongs to an adapter, and whose memory returns when it
  // goes.
  virtual std::unique_ptr<Weight> PackAdapterWeight(const at::Tensor& matrix) const = 0;
  // Does the same for a tensor that needs no packing.
  virtual at::Tensor PackAdapterTensor(const at::Tensor& tensor) const {
    return tensor.to(activations().device());
  }
  // Packs a whole adapter. A tensor object that several entries hold is copied once.
  virtual PackedLora PackLora(std::span<const LoraMatrices> modules) const = 0;
  virtual KvCache NewKvCache(const HeadShape& shape, int64_t blocks) const = 0;

  virtual void Linear(const LinearInput& input, const Weight& weight, const Adapters& adapters,
                      const Epilogue& epilogue, const at::Tensor& out) = 0;

  // For a weight that takes_int8, fills int8 `codes`, shaped as `x`, and a float32 scale for each
  // row.
  virtual void Quantize(const at::Tensor& x, const Weight& weight, const at::Tensor& codes,
                        const at::Tensor& scales) = 0;

  // The table must not take int8.
  // Writes scale * (table[token - first_token] + LoRA), or zero for a token outside the table.
  virtual void Embed(const at::Tensor& tokens, const Weight& table, int64_t first_token,
                     const Adapters& adapters, float scale, const at::Tensor& out) = 0;

  // Normalizes each run of `weight.numel()` columns on its own. `out` may be `x`.
  virtual void RmsNorm(const at::Tensor& x, const at::Tensor& weight, float epsilon,
                       const at::Tensor& out) = 0;

  // Writes the sum of the squares of each row of `x`, which may have no columns, into the one
  // float32 column of `out`.
  virtual void SumSquares(const at::Tensor& x, const at::Tensor& out) = 0;

  // Normalizes `x` in place, as one rank's columns of rows that are `whole_width` wide. `squares`
  // is float32 [ranks, rows] at any strides: each rank's SumSquares, which are added in rank order.
  virtual void RmsNormOfShare(const at::Tensor& x, const at::Tensor& squares, int64_t whole_width,
                              const at::Tensor& weight, float epsilon) = 0;

  // Replaces each of the float32 `logits` by cap * tanh(logit / cap). One that is not finite
  // becomes NaN, so that sampling still reports it.
  virtual void SoftCap(const at::Tensor& logits, float cap) = 0;

  // Adds `bias` if defined, rotates q in place, and stores rotated k and v at the plan's positions.
  virtual void RotateAndStore(const at::Tensor& qkv, const at::Tensor& bias,
                              const Rotation& rotation, const StepPlan& plan,
                              const KvCache& cache) = 0;

  // Computes causal attention for the queries in the first columns of `qkv`.
  virtual void Attend(const at::Tensor& qkv, const StepPlan& plan, const KvCache& cache,
                      const ScoreRule& rule, const at::Tensor& out) = 0;

  // Picks for each row the `experts.size(1)` largest logits (int32, always valid ids) and their
  // softmax weights (float32), over the picked ones alone if `renormalize`.
  virtual void Route(const at::Tensor& logits, bool renormalize, const at::Tensor& experts,
                     const at::Tensor& weights) = 0;

  // Sums each token's consecutive rows of `pairs`, in order, into `out` or onto it.
  virtual void SumPairs(const at::Tensor& pairs, bool accumulate, const at::Tensor& out) = 0;

  // Samples or scores row i of `logits` as rows[i] says. They are some of the plan's, and `tokens`
  // are its tokens with the stand-ins filled in.
  virtual std::vector<HeadResult> Sample(const at::Tensor& logits, std::span<const HeadRow> rows,
                                         const StepPlan& plan, const at::Tensor& tokens) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_KERNELS_H_
