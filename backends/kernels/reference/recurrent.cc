// The reference kernels that read and write recurrent states.

#include <algorithm>
#include <cmath>

#include "ATen/ops/cat.h"
#include "ATen/ops/silu.h"
#include "ATen/ops/softplus.h"
#include "backends/kernels/reference/reference_kernels.h"

namespace loraplex {
namespace {

// A StatePart is the floats from `begin` on in each of a plan's states, seen as a tensor of
// `sizes`.
struct StatePart {
  // Returns a copy of the part that `sequence` goes on from.
  at::Tensor Read(const SequenceRows& sequence) const {
    at::Tensor part = cache.blocks.new_zeros(sizes);
    ForEachPiece(sequence.read_state, part,
                 [](const at::Tensor& stored, const at::Tensor& piece) { piece.copy_(stored); });
    return part;
  }

  // Stores `part` if the plan wants the state after `row`.
  void Write(int64_t row, const at::Tensor& part) const {
    if (plan.written_states.empty()) return;
    ForEachPiece(plan.written_states[row], part,
                 [](const at::Tensor& stored, const at::Tensor& piece) { stored.copy_(piece); });
  }

  // Calls visit(stored, piece) for each piece of the contiguous `part` that one block holds.
  template <typename Visit>
  void ForEachPiece(int32_t state, const at::Tensor& part, const Visit& visit) const {
    if (state == kNoState) return;
    const int64_t block_floats = cache.blocks.size(1);
    for (int64_t done = 0; done < part.numel();) {
      const int64_t index = (begin + done) / block_floats, column = (begin + done) % block_floats;
      const int64_t count = std::min(block_floats - column, part.numel() - done);
      const int64_t block = plan.state_blocks[state + cache.first_block + index];
      visit(cache.blocks[block].narrow(0, column, count), part.view(-1).narrow(0, done, count));
      done += count;
    }
  }

  const StepPlan& plan;
  const StateCache& cache;
  int64_t begin;
  std::vector<int64_t> sizes;
};

// Turns queries or keys into [rows, value_heads, 1, key_dim], each of length one.
at::Tensor UnitHeads(const at::Tensor& columns, const DeltaShape& shape) {
  const at::Tensor heads = columns.unflatten(1, {shape.key_heads, 1, shape.key_dim});
  return heads.mul(heads.square().sum(3, /*keepdim=*/true).add(kDeltaNormEpsilon).rsqrt())
      .repeat_interleave(shape.value_heads / shape.key_heads, 1);
}

}  // namespace

void ReferenceKernels::Convolve(const at::Tensor& x, const at::Tensor& taps, const StepPlan& plan,
                                const StateCache& cache, const at::Tensor& out) {
  const DeltaShape& shape = cache.shape;
  const StatePart history{plan, cache, shape.matrix_floats(), {shape.taps - 1, shape.channels()}};
  for (const SequenceRows& sequence : plan.sequences) {
    const int64_t first = sequence.first_row, rows = sequence.num_rows;
    const at::Tensor inputs =
        at::cat({history.Read(sequence), x.narrow(0, first, rows).to(at::kFloat)});
    const at::Tensor sums = inputs.new_zeros({rows, shape.channels()});
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      sums.add_(inputs.narrow(0, tap, rows).mul(taps[tap]));
    }
    out.narrow(0, first, rows).copy_(at::silu(sums));
    for (int64_t i = 0; i < rows; ++i) {
      history.Write(first + i, inputs.narrow(0, i + 1, shape.taps - 1));
    }
  }
}

void ReferenceKernels::DeltaRule(const at::Tensor& qkv, const at::Tensor& controls,
                                 const DeltaWeights& weights, const StepPlan& plan,
                                 const StateCache& cache, const at::Tensor& out) {
  const DeltaShape& shape = cache.shape;
  const int64_t heads = shape.value_heads, key_width = shape.key_heads * shape.key_dim;
  const std::vector<at::Tensor> channels =
      qkv.to(at::kFloat).split_with_sizes({key_width, key_width, heads * shape.value_dim}, 1);
  // In one row of these, each value head has a row vector or a single number.
  const at::Tensor q = UnitHeads(channels[0], shape).div(std::sqrt(shape.key_dim));
  const at::Tensor k = UnitHeads(channels[1], shape);
  const at::Tensor v = channels[2].unflatten(1, {heads, 1, shape.value_dim});
  const at::Tensor strength = controls.narrow(1, 0, heads).sigmoid().unflatten(1, {heads, 1, 1});
  const at::Tensor step = at::softplus(controls.narrow(1, heads, heads).add(weights.step_biases));
  const at::Tensor decay = step.mul(weights.rates).neg().exp().unflatten(1, {heads, 1, 1});

  const StatePart matrices{plan, cache, 0, {heads, shape.key_dim, shape.value_dim}};
  for (const SequenceRows& sequence : plan.sequences) {
    const at::Tensor s = matrices.Read(sequence);
    for (int64_t row = sequence.first_row; row < sequence.first_row + sequence.num_rows; ++row) {
      s.mul_(decay[row]);
      s.add_(k[row].mT().mul(v[row].sub(k[row].bmm(s)).mul(strength[row])));
      out[row].copy_(q[row].bmm(s).flatten());
      matrices.Write(row, s);
    }
  }
}

}  // namespace loraplex
