// Draws a token from a row of logits, with one block and without sorting.
//
// The likeliest token has weight 1. Masses are sums of weights in fixed point, which are the same
// in any order.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_DRAW_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_DRAW_H_

#include <cstdint>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex::cuda {

// A weight's 30 bits are found in three digits, with a thread for each value of a digit.
inline constexpr int kDigitBits = 10;
inline constexpr int kDrawThreads = 1 << kDigitBits;
// Masses of this many tokens fit in 64 bits.
inline constexpr int kMaxVocabulary = 1 << 23;

struct DrawShared {
  // The low and the high half of each bin.
  uint32_t bins[2][kDrawThreads];
  uint64_t of_warp[kWarp];
  uint32_t digit;
  uint64_t left;
};

// Calls visit(token, logit) for first, first + step and so on, with `kBatch` loads in flight.
template <int kBatch = 4, typename Visit>
LORAPLEX_DEVICE void ForEachLogit(const float* logits, int first, int end, int step,
                                  const Visit& visit) {
  LORAPLEX_ROLLED
  for (; first < end; first += kBatch * step) {
    float values[kBatch];
    LORAPLEX_UNROLL
    for (int i = 0; i < kBatch; ++i) values[i] = logits[Min(first + i * step, end - 1)];
    LORAPLEX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) visit(first + i * step, values[i]);
    }
  }
}

struct Distribution {
  // Zero if a filter has dropped the token.
  LORAPLEX_DEVICE float Weight(float logit) const {
    const float weight = expf((logit - largest) / temperature);
    return weight >= least ? weight : 0;
  }

  const float* logits;
  int size;
  float largest;
  float temperature;
  float least;
};

LORAPLEX_DEVICE uint64_t MassOf(float weight) { return static_cast<uint64_t>(weight * 0x1p40f); }

// The sum over this lane and those before it.
LORAPLEX_DEVICE uint64_t ScanLanes(uint64_t value) {
  LORAPLEX_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const uint64_t other = Shuffle(value, Max(0, Lane() - step));
    if (Lane() >= step) value += other;
  }
  return value;
}

// The largest weight such that the tokens at or above it number `count`, or if that is 0, hold the
// share `share` of the mass.
LORAPLEX_DEVICE float Threshold(const Distribution& tokens, int count, float share,
                                DrawShared& shared) {
  uint32_t found = 0;
  uint64_t wanted = count;
  LORAPLEX_ROLLED
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    const int own = kDrawThreads - 1 - ThreadIndex();
    shared.bins[0][own] = shared.bins[1][own] = 0;
    SyncBlock();
    ForEachLogit(tokens.logits, ThreadIndex(), tokens.size, kDrawThreads, [&](int, float logit) {
      const float weight = tokens.Weight(logit);
      const uint64_t amount = count > 0 ? weight > 0 : MassOf(weight);
      if (amount == 0 || BitsOf(weight) >> (shift + kDigitBits) != found) return;
      const uint32_t bin = (BitsOf(weight) >> shift) % kDrawThreads;
      const auto low = static_cast<uint32_t>(amount);
      const bool carry = AtomicAdd(&shared.bins[0][bin], low) + low < low;
      const auto high = static_cast<uint32_t>(amount >> 32) + carry;
      if (high != 0) AtomicAdd(&shared.bins[1][bin], high);
    });
    SyncBlock();
    const uint64_t amount = uint64_t{shared.bins[1][own]} << 32 | shared.bins[0][own];
    uint64_t through = ScanLanes(amount);
    if (Lane() == kWarp - 1) shared.of_warp[WarpIndex()] = through;
    SyncBlock();
    const uint64_t of_warp = shared.of_warp[Lane()], through_warp = ScanLanes(of_warp);
    const uint64_t total = Shuffle(through_warp, kWarp - 1);
    through += Shuffle(through_warp - of_warp, WarpIndex());
    if (wanted == 0) {
      const auto mass = static_cast<uint64_t>(ceil(static_cast<double>(total) * share));
      wanted = Max<uint64_t>(1, Min(mass, total));
    }
    // Fewer than `count` tokens have any weight.
    if (wanted > total) return 0;
    if (through >= wanted && through - amount < wanted) {
      shared.digit = own;
      shared.left = wanted - (through - amount);
    }
    SyncBlock();
    found = found << kDigitBits | shared.digit;
    wanted = shared.left;
  }
  return FloatOf(found);
}

// The token at which the mass, in order of id, passes the share `draw`. Each turn narrows the range
// to one warp's piece of it.
LORAPLEX_DEVICE int Invert(const Distribution& tokens, double draw, DrawShared& shared) {
  int first = 0;
  uint64_t target = 0;
  for (int size = tokens.size; size > 1;) {
    const int piece = Pieces(size, kWarp), begin = first + WarpIndex() * piece;
    uint64_t mass = 0;
    ForEachLogit(tokens.logits, begin + Lane(), Min(begin + piece, first + size), kWarp,
                 [&](int, float logit) { mass += MassOf(tokens.Weight(logit)); });
    mass = ReduceLanes(mass, Plus());
    SyncBlock();
    if (Lane() == 0) shared.of_warp[WarpIndex()] = mass;
    SyncBlock();
    if (size == tokens.size) {
      const uint64_t total = ReduceLanes(shared.of_warp[Lane()], Plus());
      target = Min(total - 1, static_cast<uint64_t>(draw * static_cast<double>(total)));
    }
    for (int warp = 0; size > piece && target >= shared.of_warp[warp]; ++warp) {
      target -= shared.of_warp[warp];
      first += piece;
      size -= piece;
    }
    size = Min(size, piece);
  }
  return first;
}

LORAPLEX_DEVICE int Draw(const float* logits, int size, float largest, const SamplingParams& params,
                         int position, DrawShared& shared) {
  Distribution tokens{logits, size, largest, params.temperature, 0};
  if (params.top_k > 0 && params.top_k < size) {
    tokens.least = Threshold(tokens, params.top_k, 0, shared);
  }
  if (params.top_p < 1) tokens.least = Threshold(tokens, 0, params.top_p, shared);
  tokens.least = fmaxf(tokens.least, params.min_p);
  return Invert(tokens, UniformDraw(params.seed, position), shared);
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_DRAW_H_
