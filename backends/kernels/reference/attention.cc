// The reference kernels that read and write the KV cache.

#include <algorithm>
#include <cmath>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/tensor.h"
#include "backends/kernels/float8.h"
#include "backends/kernels/reference/reference_kernels.h"

namespace loraplex {
namespace {

// The cache as [slots, 2 (k, v), kv_heads, head_dim].
at::Tensor Slots(const KvCache& cache) { return cache.blocks.flatten(0, 1); }

// A cache keeps 8-bit floats as bytes, since few operators take them as they are.
at::Tensor ToCodes(const at::Tensor& values) {
  return values.clamp(-kLargestFloat8, kLargestFloat8).to(at::kFloat8_e4m3fn).view(at::kByte);
}
at::Tensor FromCodes(const at::Tensor& codes) {
  return codes.view(at::kFloat8_e4m3fn).to(at::kFloat);
}

// The slots of a sequence's positions [begin, end).
at::Tensor SlotsOf(const StepPlan& plan, const KvCache& cache, const SequenceRows& sequence,
                   int64_t begin, int64_t end) {
  const std::vector<int32_t>& table = plan.block_tables[cache.group];
  std::vector<int64_t> slots;
  for (int64_t position = begin; position < end; ++position) {
    const int64_t block = table[sequence.first_block + position / kKvBlockTokens];
    slots.push_back(block * kKvBlockTokens + position % kKvBlockTokens);
  }
  return at::tensor(slots, at::TensorOptions(cache.blocks.device()).dtype(at::kLong));
}

}  // namespace

KvCache ReferenceKernels::NewKvCache(const HeadShape& shape, int64_t blocks) const {
  return {shape, at::empty({blocks, kKvBlockTokens, 2, shape.kv_heads, shape.head_dim},
                           options_.dtype(float8_kv_ ? at::kByte : dtype()))};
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
        heads.narrow(1, 0, shape.heads + shape.kv_heads).narrow(2, 0, turning);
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

  at::Tensor kv = heads.slice(1, shape.heads).unflatten(1, {2, -1}).to(dtype());
  if (float8_kv_) kv = ToCodes(kv);
  for (const SequenceRows& sequence : plan.sequences) {
    const int64_t first = plan.positions[sequence.first_row];
    Slots(cache).index_copy_(0, SlotsOf(plan, cache, sequence, first, first + sequence.num_rows),
                             kv.narrow(0, sequence.first_row, sequence.num_rows));
  }
}

void ReferenceKernels::Attend(const at::Tensor& qkv, const StepPlan& plan, const KvCache& cache,
                              const ScoreRule& rule, const at::Tensor& out) {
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
        Slots(cache).index_select(0, SlotsOf(plan, cache, sequence, begin, end));
    // [2, heads, keys, head_dim]
    const at::Tensor kv = (float8_kv_ ? FromCodes(stored) : stored)
                              .index_select(2, kv_head_of)
                              .permute({1, 2, 0, 3})
                              .to(at::kFloat);
    const at::Tensor q = qkv.narrow(0, sequence.first_row, sequence.num_rows)
                             .unflatten(1, {-1, shape.head_dim})
                             .narrow(1, 0, shape.heads)
                             .transpose(0, 1)
                             .to(at::kFloat);
    const at::Tensor age =
        at::arange(first, end, index).unsqueeze(1).sub(at::arange(begin, end, index));
    const at::Tensor unseen = age.lt(0).logical_or(age.ge(window > 0 ? window : end));
    const at::Tensor scores = q.bmm(kv[0].mT()).mul(rule.scale);
    if (rule.softcap > 0) scores.div_(rule.softcap).tanh_().mul_(rule.softcap);
    scores.masked_fill_(unseen, -INFINITY);
    out.narrow(0, sequence.first_row, sequence.num_rows)
        .copy_(scores.softmax(2).bmm(kv[1]).transpose(0, 1).flatten(1));
  }
}

}  // namespace loraplex
