// The reference kernels that read and write the KV cache.

#include <algorithm>
#include <cmath>
#include <optional>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/tensor.h"
#include "backends/kernels/float8.h"
#include "backends/kernels/reference/reference_kernels.h"

namespace loraplex {
namespace {

// A token keeps its keys and then its values, unless its key holds its value.
int64_t StoredHeads(const HeadShape& shape) { return shape.kv_heads * (shape.latent > 0 ? 1 : 2); }

// The cache as [blocks, kKvBlockTokens, stored heads, head_dim].
at::Tensor Slots(const KvCache& cache, at::ScalarType dtype) {
  return cache.blocks.view(dtype).unflatten(
      1, {kKvBlockTokens, StoredHeads(cache.shape), cache.shape.head_dim});
}

at::Tensor ToCodes(const at::Tensor& values) {
  return values.clamp(-kLargestFloat8, kLargestFloat8).to(at::kFloat8_e4m3fn).view(at::kByte);
}
at::Tensor FromCodes(const at::Tensor& codes) {
  return codes.view(at::kFloat8_e4m3fn).to(at::kFloat);
}

// The indices into Slots of a sequence's positions [begin, end).
c10::List<std::optional<at::Tensor>> SlotsOf(const StepPlan& plan, const KvCache& cache,
                                             const SequenceRows& sequence, int64_t begin,
                                             int64_t end) {
  const std::vector<int32_t>& table = plan.block_tables[cache.group];
  std::vector<int64_t> blocks, tokens;
  for (int64_t position = begin; position < end; ++position) {
    blocks.push_back(table[sequence.first_block + position / kKvBlockTokens]);
    tokens.push_back(position % kKvBlockTokens);
  }
  const at::TensorOptions index = cache.blocks.options().dtype(at::kLong);
  return {at::tensor(blocks, index), at::tensor(tokens, index)};
}

// The softmax of [heads, queries, keys], in which each head's sink takes a share.
at::Tensor SharesOf(const at::Tensor& scores, const at::Tensor& sinks) {
  if (!sinks.defined()) return scores.softmax(2);
  const at::Tensor sink_scores = sinks.view({-1, 1, 1}).expand({-1, scores.size(1), 1});
  return at::cat({scores, sink_scores}, 2).softmax(2).narrow(2, 0, scores.size(2));
}

}  // namespace

int64_t ReferenceKernels::KvBlockBytes(const HeadShape& shape) const {
  return kKvBlockTokens * StoredHeads(shape) * shape.head_dim * at::elementSize(kv_dtype());
}

at::Tensor ReferenceKernels::NewCacheStore(int64_t blocks, int64_t block_bytes) const {
  return at::empty({blocks, block_bytes}, options_.dtype(at::kByte));
}

void ReferenceKernels::RotateAndStore(const at::Tensor& qkv, const at::Tensor& bias,
                                      const Rotation& rotation, const StepPlan& plan,
                                      const KvCache& cache) {
  const HeadShape& shape = cache.shape;
  at::Tensor heads = qkv.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (bias.defined()) heads.add_(bias);
  heads = heads.unflatten(1, {-1, shape.head_dim});

  if (const int64_t turning = rotation.angles.size(1); turning > 0) {
    const at::Tensor rotated =
        heads.slice(1, 0, shape.heads + shape.kv_heads).narrow(2, 0, turning);
    const std::vector<at::Tensor> half = rotated.chunk(2, 2);
    const std::vector<at::Tensor> cos_sin = rotation.angles.unsqueeze(1).chunk(2, 2);
    rotated.copy_(at::cat({half[0].mul(cos_sin[0]).sub(half[1].mul(cos_sin[1])),
                           half[1].mul(cos_sin[0]).add(half[0].mul(cos_sin[1]))},
                          2));
  }
  if (rotation.query_scales.defined()) {
    heads.narrow(1, 0, shape.heads).mul_(rotation.query_scales.unsqueeze(1));
  }
  qkv.copy_(heads.flatten(1));
  if (heads.size(1) == shape.heads) return;

  at::Tensor kv = heads.slice(1, shape.heads).to(dtype());
  if (float8_kv_) kv = ToCodes(kv);
  for (const SequenceRows& sequence : plan.sequences) {
    const int64_t first = plan.positions[sequence.first_row];
    Slots(cache, kv_dtype())
        .index_put_(SlotsOf(plan, cache, sequence, first, first + sequence.num_rows),
                    kv.narrow(0, sequence.first_row, sequence.num_rows));
  }
}

void ReferenceKernels::Attend(const at::Tensor& qkv, const StepPlan& plan, const KvCache& cache,
                              const ScoreRule& rule, const at::Tensor& sinks,
                              const at::Tensor& out) {
  const int64_t window = rule.window;
  const HeadShape& shape = cache.shape;
  const at::TensorOptions index = options_.dtype(at::kLong);
  const at::Tensor kv_head_of =
      at::arange(shape.heads, index).add(shape.first_in_group).floor_divide(shape.group);
  for (const SequenceRows& sequence : plan.sequences) {
    const int64_t first = plan.positions[sequence.first_row];
    const int64_t end = first + sequence.num_rows;
    const int64_t begin = window > 0 ? std::max<int64_t>(0, first - window + 1) : 0;
    const at::Tensor stored =
        Slots(cache, kv_dtype()).index(SlotsOf(plan, cache, sequence, begin, end));
    // These four are [heads, tokens, elements].
    const at::Tensor kv = (float8_kv_ ? FromCodes(stored) : stored).transpose(0, 1).to(at::kFloat);
    const at::Tensor k = kv.index_select(0, kv_head_of);
    const at::Tensor v = shape.latent > 0 ? k.slice(2, -shape.latent)
                                          : kv.index_select(0, kv_head_of.add(shape.kv_heads));
    const at::Tensor q = qkv.narrow(0, sequence.first_row, sequence.num_rows)
                             .narrow(1, 0, shape.heads * shape.head_dim)
                             .unflatten(1, {shape.heads, shape.head_dim})
                             .transpose(0, 1)
                             .to(at::kFloat);
    const at::Tensor age =
        at::arange(first, end, index).unsqueeze(1).sub(at::arange(begin, end, index));
    const at::Tensor unseen = age.lt(0).logical_or(age.ge(window > 0 ? window : end));
    const at::Tensor scores = q.bmm(k.mT()).mul(rule.scale);
    if (rule.softcap > 0) scores.div_(rule.softcap).tanh_().mul_(rule.softcap);
    scores.masked_fill_(unseen, -INFINITY);
    out.narrow(0, sequence.first_row, sequence.num_rows)
        .copy_(SharesOf(scores, sinks).bmm(v).transpose(0, 1).flatten(1));
  }
}

}  // namespace loraplex
