// The reference kernels that treat each row on its own.

#include <algorithm>
#include <cmath>

#include "backends/kernels/reference/reference_kernels.h"

namespace loraplex {
namespace {

int32_t Draw(const at::Tensor& logits, const SamplingParams& params, int32_t position) {
  if (params.temperature == 0) return logits.argmax().item<int32_t>();
  const at::Tensor exact = logits.to(at::kDouble);
  // The likeliest token has weight 1.
  at::Tensor weights = exact.sub(exact.max()).div(params.temperature).exp();
  const auto drop_below = [&](const at::Tensor& least) { weights.mul_(weights.ge(least)); };
  if (params.top_k > 0 && params.top_k < weights.numel()) {
    drop_below(std::get<0>(weights.topk(params.top_k)).min());
  }
  if (params.top_p < 1) {
    const at::Tensor sorted = std::get<0>(weights.sort(0, /*descending=*/true));
    const at::Tensor mass = sorted.cumsum(0);
    drop_below(sorted[mass.lt(mass[-1].mul(params.top_p)).sum().item<int64_t>()]);
  }
  weights.mul_(weights.ge(params.min_p));
  const at::Tensor mass = weights.cumsum(0);
  return mass.le(mass[-1].mul(UniformDraw(params.seed, position))).sum().item<int32_t>();
}

at::Tensor ApplyTallies(const at::Tensor& logits, const HeadRow& row, const StepPlan& plan,
                        const at::Tensor& tokens) {
  if (row.num_tallies == 0 && !row.tally_own_token) return logits;
  const at::Tensor table = logits.new_zeros({3, logits.numel()}, logits.options().device(at::kCPU));
  auto entries = table.accessor<float, 2>();
  for (const TokenTally& tally :
       std::span(plan.tallies).subspan(row.first_tally, row.num_tallies)) {
    entries[0][tally.token] = tally.bias;
    entries[1][tally.token] = static_cast<float>(tally.in_prompt);
    entries[2][tally.token] = static_cast<float>(tally.outputs);
  }
  if (row.tally_own_token) entries[2][tokens[row.row].item<int32_t>()] += 1;
  const at::Tensor moved = table.to(logits.device());
  const at::Tensor biased = logits.add(moved[0]), outputs = moved[2];
  const SamplingParams& params = row.sampling;
  return biased.div(params.repetition_penalty)
      .where(biased.gt(0), biased.mul(params.repetition_penalty))
      .where(moved[1].add(outputs).gt(0), biased)
      .sub(outputs.mul(params.frequency_penalty))
      .sub(outputs.sign().mul(params.presence_penalty))
      .clamp(-kMaxTalliedLogit, kMaxTalliedLogit);
}

at::Tensor ApplyMask(const at::Tensor& logits, const TokenBits* mask) {
  if (mask == nullptr) return logits;
  const at::Tensor banned =
      logits.new_zeros({logits.numel()}, logits.options().device(at::kCPU).dtype(at::kBool));
  auto entries = banned.accessor<bool, 1>();
  for (int64_t token = 0; token < logits.numel(); ++token) entries[token] = !mask->Has(token);
  return logits.masked_fill(banned.to(logits.device()), -INFINITY);
}

HeadResult SampleRow(const at::Tensor& logits, const HeadRow& row, const StepPlan& plan,
                     const at::Tensor& tokens) {
  if (!logits.isfinite().all().item<bool>()) return {.finite = false};
  HeadResult result{.token = row.token};
  if (row.token == HeadRow::kSample) {
    result.token = Draw(ApplyMask(ApplyTallies(logits, row, plan, tokens), plan.MaskOf(row)),
                        row.sampling, plan.positions[row.row]);
  }
  const at::Tensor logprobs = logits.log_softmax(0);
  result.logprob = logprobs[result.token].item<float>();
  if (row.top_logprobs > 0) {
    const at::Tensor order = logits.argsort(/*stable=*/true, 0, /*descending=*/true);
    for (int64_t i = 0; i < std::min<int64_t>(row.top_logprobs, order.numel()); ++i) {
      const auto token = order[i].item<int32_t>();
      result.top.push_back({token, logprobs[token].item<float>()});
    }
  }
  return result;
}

// The columns of each row's `count` largest entries, in order. Ties go to the lowest column.
at::Tensor Best(const at::Tensor& rows, int64_t count) {
  return rows.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, count);
}

// Returns `merits` with minus infinity for the experts outside each row's best groups.
at::Tensor KeepBestGroups(const at::Tensor& merits, const RouteRule& rule) {
  const at::Tensor grouped = merits.unflatten(1, {rule.groups, -1});
  const at::Tensor sums = std::get<0>(grouped.topk(2, 2)).sum(2);
  const at::Tensor dropped = sums.new_ones(sums.sizes(), sums.options().dtype(at::kBool))
                                 .scatter(1, Best(sums, rule.top_groups), false);
  return grouped.masked_fill(dropped.unsqueeze(2), -INFINITY).flatten(1);
}

}  // namespace

void ReferenceKernels::RmsNorm(const at::Tensor& x, const at::Tensor& weight, float epsilon,
                               const at::Tensor& out) {
  const at::Tensor runs = x.to(at::kFloat).unflatten(1, {-1, weight.numel()});
  const at::Tensor inverse = runs.square().mean(2, /*keepdim=*/true).add(epsilon).rsqrt();
  out.copy_(runs.mul(inverse).mul(weight).flatten(1));
}

void ReferenceKernels::SumSquares(const at::Tensor& x, const at::Tensor& out) {
  out.copy_(x.to(at::kFloat).square().sum(1, /*keepdim=*/true));
}

void ReferenceKernels::RmsNormOfShare(const at::Tensor& x, const at::Tensor& squares,
                                      int64_t whole_width, const at::Tensor& weight,
                                      float epsilon) {
  at::Tensor total = squares[0];
  for (int64_t rank = 1; rank < squares.size(0); ++rank) total = total.add(squares[rank]);
  const at::Tensor inverse = total.div(whole_width).add(epsilon).rsqrt();
  x.copy_(x.to(at::kFloat).mul(inverse.unsqueeze(1)).mul(weight));
}

void ReferenceKernels::SoftCap(const at::Tensor& logits, float cap) {
  logits.masked_fill_(logits.isinf(), NAN).div_(cap).tanh_().mul_(cap);
}

void ReferenceKernels::Route(const at::Tensor& logits, const RouteRule& rule,
                             const RouteVectors& vectors, const at::Tensor& experts,
                             const at::Tensor& weights) {
  const at::Tensor scores = rule.sigmoid ? logits.sigmoid() : logits.softmax(1);
  // Logits keep the order of shares that underflow.
  at::Tensor merits = rule.sigmoid ? scores : logits;
  if (vectors.choice_bias.defined()) merits = merits.add(vectors.choice_bias);
  if (rule.groups > 1) merits = KeepBestGroups(merits, rule);
  const at::Tensor picked = Best(merits, experts.size(1));
  experts.copy_(picked);

  weights.copy_(scores.gather(1, picked));
  if (rule.renormalize) {
    weights.div_(weights.sum(1, /*keepdim=*/true).add(rule.sigmoid ? 1e-20 : 0));
  }
  weights.mul_(rule.scale);
  if (vectors.scales.defined()) weights.mul_(vectors.scales.take(picked));
}

void ReferenceKernels::SumPairs(const at::Tensor& pairs, bool accumulate, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const at::Tensor sums = pairs.to(at::kFloat).unflatten(0, {out.size(0), -1}).sum(1);
  out.copy_(accumulate ? sums.add(out) : sums);
}

std::vector<HeadResult> ReferenceKernels::Sample(const at::Tensor& logits,
                                                 std::span<const HeadRow> rows,
                                                 const StepPlan& plan, const at::Tensor& tokens) {
  std::vector<HeadResult> results;
  results.reserve(rows.size());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    results.push_back(SampleRow(logits[i], rows[i], plan, tokens));
  }
  return results;
}

}  // namespace loraplex
