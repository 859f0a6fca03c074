#include "backends/kernels/cpu/sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <vector>

#include "backends/kernels/records.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/sampling.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/vector-inl.h"
#include "hwy/contrib/algo/find-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

// The first of the largest logits, or -1 if any is not finite.
int64_t FindLargest(std::span<const float> logits) {
  Vector largest = Splat(logits[0]);
  // x - x is NaN exactly when x is not finite, and then has bits set.
  Vector broken = hn::Zero(Floats());
  ForEachVector(std::ssize(logits), [&](int64_t i, int64_t count) HWY_ATTR {
    const Vector values = LoadFloats(logits.data() + i, count);
    largest = hn::MaskedMaxOr(largest, hn::FirstN(Floats(), count), largest, values);
    broken = hn::Or(broken, hn::Sub(values, values));
  });
  if (!hn::AllTrue(Floats(), hn::Eq(broken, hn::Zero(Floats())))) return -1;
  return static_cast<int64_t>(
      hn::Find(Floats(), hn::ReduceMax(Floats(), largest), logits.data(), logits.size()));
}

// Writes the logits to `out`, with -infinity for the tokens that `mask` lacks, and returns the
// first of the largest.
int64_t MaskLogits(std::span<const float> logits, std::span<const uint32_t> mask, float* out) {
  static_assert(32 % kLanes == 0, "a vector's bits lie in one word");
  const hn::RebindToUnsigned<Floats> words;
  const auto lane_bits = hn::Shl(hn::Set(words, 1), hn::Iota(words, 0));
  const Vector banned = hn::Neg(hn::Inf(Floats()));
  Vector largest = banned;
  ForEachVector(std::ssize(logits), [&](int64_t i, int64_t count) HWY_ATTR {
    const uint32_t bits = i / 32 < std::ssize(mask) ? mask[i / 32] >> i % 32 : 0;
    const auto allowed = hn::RebindMask(Floats(), hn::TestBit(hn::Set(words, bits), lane_bits));
    const Vector values = hn::IfThenElse(allowed, LoadFloats(logits.data() + i, count), banned);
    StoreFloats(values, out + i, count);
    largest = hn::MaskedMaxOr(largest, hn::FirstN(Floats(), count), largest, values);
  });
  return static_cast<int64_t>(
      hn::Find(Floats(), hn::ReduceMax(Floats(), largest), out, logits.size()));
}

// weights = e^((logits - largest) / temperature). Returns their sum.
double Weigh(std::span<const float> logits, float largest, float temperature, float* weights) {
  // Short float sums, added up as doubles, keep a large vocabulary's small terms.
  constexpr int64_t kBatch = 64 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < std::ssize(logits); first += kBatch) {
    Vector sum = hn::Zero(Floats());
    const int64_t size = std::min(kBatch, std::ssize(logits) - first);
    ForEachVector(size, [&](int64_t i, int64_t count) HWY_ATTR {
      const Vector gap = hn::Sub(LoadFloats(logits.data() + first + i, count), Splat(largest));
      const Vector weight = ExpOfNegative(hn::Div(gap, Splat(temperature)));
      StoreFloats(weight, weights + first + i, count);
      sum = hn::MaskedAddOr(sum, hn::FirstN(Floats(), count), sum, weight);
    });
    total += hn::ReduceSum(Floats(), sum);
  }
  return total;
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(FindLargest);
HWY_EXPORT(MaskLogits);
HWY_EXPORT(Weigh);

namespace {

// The `count` tokens with the largest values, largest first, and the lowest id among equals.
std::vector<TokenLogprob> Largest(std::span<const float> values, int64_t count) {
  const auto before = [](const TokenLogprob& a, const TokenLogprob& b) {
    return a.logprob > b.logprob || (a.logprob == b.logprob && a.token < b.token);
  };
  std::vector<TokenLogprob> heap;
  for (int32_t token = 0; token < std::ssize(values); ++token) {
    if (std::ssize(heap) == count) {
      if (values[token] <= heap.front().logprob) continue;
      std::ranges::pop_heap(heap, before);
      heap.pop_back();
    }
    heap.push_back({token, values[token]});
    std::ranges::push_heap(heap, before);
  }
  std::ranges::sort_heap(heap, before);
  return heap;
}

// The weight if it is kept, or else 0. A branch on this would often be mispredicted.
float Kept(float weight, float least) {
  const uint32_t mask = -static_cast<uint32_t>(weight >= least);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(weight) & mask);
}

double MassFrom(std::span<const float> weights, float least) {
  double mass = 0;
  for (const float weight : weights) mass += Kept(weight, least);
  return mass;
}

// Going down from the largest weight, the one at which the sum reaches `wanted`. It ends at
// `floor`. Positive floats are ordered as their bits are. So each round sums the weights by ranges
// of bits and goes on in one range, and nothing is sorted.
float WeightThatReaches(std::span<const float> weights, float floor, double wanted) {
  constexpr int kRangeBits = 10;
  thread_local std::vector<float> left;
  left.resize(weights.size());
  auto low = std::bit_cast<uint32_t>(floor);
  uint32_t width = std::bit_cast<uint32_t>(2.0f) - low;
  double above = 0;
  while (width > 1) {
    size_t count = 0;
    for (const float weight : weights) {
      left[count] = weight;
      count += std::bit_cast<uint32_t>(weight) - low < width ? 1 : 0;
    }
    weights = std::span(left).first(count);
    if (count > 0 && std::ranges::adjacent_find(weights, std::not_equal_to()) == weights.end()) {
      return weights[0];
    }
    const int shift = std::max(static_cast<int>(std::bit_width(width - 1)) - kRangeBits, 0);
    std::array<double, 1 << kRangeBits> masses{};
    for (const float weight : weights) {
      masses[(std::bit_cast<uint32_t>(weight) - low) >> shift] += weight;
    }
    uint32_t range = (width - 1) >> shift;
    for (; range > 0 && (masses[range] == 0 || above + masses[range] < wanted); --range) {
      above += masses[range];
    }
    low += range << shift;
    width = 1U << shift;
  }
  return std::bit_cast<float>(low);
}

// The least weight that top_k and top_p keep. `total` is the sum of all.
float LeastKept(std::span<const float> weights, double total, const SamplingParams& params) {
  float least = 0;
  if (params.top_k > 0 && params.top_k < std::ssize(weights)) {
    least = Largest(weights, params.top_k).back().logprob;
    total = MassFrom(weights, least);
  }
  if (params.top_p >= 1) return least;
  // Tokens below this weigh less, all together, than what top_p drops, so none of them is kept.
  const double negligible = total * (1.0 - params.top_p) / static_cast<double>(weights.size());
  const float floor = std::clamp(static_cast<float>(negligible), least, 1.0f);
  return WeightThatReaches(weights, floor, total * params.top_p);
}

// Walks the kept tokens in order of id, up to the share `draw` of their mass.
int32_t Draw(std::span<const float> weights, float least, double draw) {
  const double target = draw * MassFrom(weights, least);
  double mass = 0;
  int32_t token = 0;
  for (; token + 1 < std::ssize(weights); ++token) {
    mass += Kept(weights[token], least);
    if (mass > target) break;
  }
  return token;
}

float Tallied(float logit, const TokenTally& tally, const SamplingParams& params) {
  logit += tally.bias;
  if (tally.in_prompt + tally.outputs > 0) {
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  }
  logit -= static_cast<float>(tally.outputs) * params.frequency_penalty;
  if (tally.outputs > 0) logit -= params.presence_penalty;
  return std::clamp(logit, -kMaxTalliedLogit, kMaxTalliedLogit);
}

// Valid until this thread's next call.
std::span<const float> ApplyTallies(std::span<const float> logits, const HeadRow& row,
                                    const StepPlan& plan, int32_t own_token) {
  thread_local std::vector<float> changed;
  changed.assign(logits.begin(), logits.end());
  TokenTally own{.token = own_token};
  for (const TokenTally& tally :
       std::span(plan.tallies).subspan(row.first_tally, row.num_tallies)) {
    changed[tally.token] = Tallied(logits[tally.token], tally, row.sampling);
    if (tally.token == own_token) own = tally;
  }
  ++own.outputs;
  if (row.tally_own_token) changed[own_token] = Tallied(logits[own_token], own, row.sampling);
  return changed;
}

}  // namespace

HeadResult SampleRow(std::span<const float> logits, const HeadRow& row, const StepPlan& plan,
                     int32_t own_token) {
  const int64_t best = HWY_DYNAMIC_DISPATCH(FindLargest)(logits);
  if (best < 0) return {.finite = false};
  thread_local std::vector<float> weights;
  // The likeliest token has weight 1.
  const auto weigh = [&](std::span<const float> values, int64_t largest, float temperature) {
    weights.resize(values.size());
    return HWY_DYNAMIC_DISPATCH(Weigh)(values, values[largest], temperature, weights.data());
  };

  HeadResult result{.token = row.token};
  if (row.token == HeadRow::kSample) {
    const SamplingParams& params = row.sampling;
    const bool tallied = row.num_tallies > 0 || row.tally_own_token;
    std::span<const float> values = tallied ? ApplyTallies(logits, row, plan, own_token) : logits;
    if (const TokenBits* mask = plan.MaskOf(row)) {
      thread_local std::vector<float> masked;
      masked.resize(values.size());
      result.token = static_cast<int32_t>(
          HWY_DYNAMIC_DISPATCH(MaskLogits)(values, mask->words, masked.data()));
      values = masked;
    } else {
      result.token =
          static_cast<int32_t>(tallied ? HWY_DYNAMIC_DISPATCH(FindLargest)(values) : best);
    }
    if (params.temperature != 0) {
      const double total = weigh(values, result.token, params.temperature);
      const float least = std::max(LeastKept(weights, total, params), params.min_p);
      result.token = Draw(weights, least, UniformDraw(params.seed, plan.positions[row.row]));
    }
  }
  if (!row.logprob && row.top_logprobs == 0) return result;

  const double log_total = logits[best] + std::log(weigh(logits, best, 1));
  result.logprob = static_cast<float>(logits[result.token] - log_total);
  if (row.top_logprobs > 0) result.top = Largest(logits, row.top_logprobs);
  for (TokenLogprob& entry : result.top) {
    entry.logprob = static_cast<float>(entry.logprob - log_total);
  }
  return result;
}

}  // namespace loraplex::cpu
#endif
