// Draws a token from a row of logits, with one block and without sorting.
//
// The likeliest token has weight 1. Masses are sums of weights in fixed point, which are the same
// in any order.
//
// A filter takes three passes over its tokens. So one pass first copies the likely ones to a
// shortlist in shared memory, and the rest reads that alone. The whole row serves when they are too
// many, or too few for the filters. Both ways give the same token.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_DRAW_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_DRAW_H_

#include <cstdint>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex::cuda {

// A key's 30 bits are found in three digits, with a thread for each value of a digit.
inline constexpr int kDigitBits = 10;
inline constexpr int kDrawThreads = 1 << kDigitBits;
// Masses of this many tokens fit in 64 bits.
inline constexpr int kMaxVocabulary = 1 << 23;
// Any weight below this has no mass.
inline constexpr float kLeastWeight = 0x1p-40f;
inline constexpr int kMostListed = 4096;
// For top-p alone, the shortlist reaches down to the best token of this many threads. About 2,100
// tokens are then on it.
inline constexpr int kTopPThreads = 896;

struct WeighedToken {
  int32_t token;
  float weight;
};

struct DrawShared {
  // The low and the high half of each bin.
  uint32_t bins[2][kDrawThreads];
  uint64_t of_warp[kWarp];
  uint32_t digit;
  uint64_t left;
  BlockExchange exchange;
  // It counts those that did not fit, too.
  uint32_t num_listed;
  WeighedToken listed[kMostListed];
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

// The next three are sets of tokens. ForEach calls visit(token, weight) for this thread's share.
struct WholeRow {
  LORAPLEX_DEVICE float Weight(float logit) const { return expf((logit - largest) / temperature); }

  template <typename Visit>
  LORAPLEX_DEVICE void ForEach(const Visit& visit) const {
    ForEachLogit(logits, ThreadIndex(), size, kDrawThreads,
                 [&](int token, float logit) { visit(token, Weight(logit)); });
  }

  const float* logits;
  int size;
  float largest;
  float temperature;
};

struct Shortlist {
  template <typename Visit>
  LORAPLEX_DEVICE void ForEach(const Visit& visit) const {
    LORAPLEX_ROLLED
    for (int i = ThreadIndex(); i < size; i += kDrawThreads) visit(at[i].token, at[i].weight);
  }

  const WeighedToken* at;
  int size;
};

// Each thread's likeliest token, without its id.
struct BestOfThreads {
  template <typename Visit>
  LORAPLEX_DEVICE void ForEach(const Visit& visit) const {
    visit(0, weight);
  }

  float weight;
};

LORAPLEX_DEVICE uint64_t MassOf(float weight) { return static_cast<uint64_t>(weight * 0x1p40f); }

// The mass that comes before the token which `draw` picks.
LORAPLEX_DEVICE uint64_t MassBefore(double draw, uint64_t total) {
  return Min(total - 1, static_cast<uint64_t>(draw * static_cast<double>(total)));
}

struct Entry {
  uint32_t key;
  uint64_t amount;
};

// Each token has the entry entry_of(token, weight). Returns the largest key such that the amounts
// at or above it reach wanted_of(the sum of all), which is positive, or 0 if they never do.
template <typename Tokens, typename EntryOf, typename WantedOf>
LORAPLEX_DEVICE uint32_t Select(const Tokens& tokens, const EntryOf& entry_of,
                                const WantedOf& wanted_of, DrawShared& shared) {
  uint32_t found = 0;
  uint64_t wanted = 0;
  LORAPLEX_ROLLED
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    const int own = kDrawThreads - 1 - ThreadIndex();
    shared.bins[0][own] = shared.bins[1][own] = 0;
    SyncBlock();
    tokens.ForEach([&](int token, float weight) {
      const auto [key, amount] = entry_of(token, weight);
      if (amount == 0 || key >> (shift + kDigitBits) != found) return;
      const uint32_t bin = (key >> shift) % kDrawThreads;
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
    if (wanted == 0) wanted = wanted_of(total);
    if (wanted > total) return 0;
    if (through >= wanted && through - amount < wanted) {
      shared.digit = own;
      shared.left = wanted - (through - amount);
    }
    SyncBlock();
    found = found << kDigitBits | shared.digit;
    wanted = shared.left;
  }
  return found;
}

// The weight of the token at place `count` from the top, or 0 if fewer have any.
template <typename Tokens>
LORAPLEX_DEVICE float TopKWeight(const Tokens& tokens, int count, DrawShared& shared) {
  const auto entry_of = [](int, float weight) { return Entry{BitsOf(weight), weight > 0}; };
  const auto wanted_of = [&](uint64_t) { return static_cast<uint64_t>(count); };
  return FloatOf(Select(tokens, entry_of, wanted_of, shared));
}

// The least weight that top-k and top-p keep. `unseen` is mass that counts for top-p although its
// tokens are not in the set. If top-p would keep some of those, the result is 0.
template <typename Tokens>
LORAPLEX_DEVICE float LeastKept(const Tokens& tokens, int top_k, float top_p, uint64_t unseen,
                                DrawShared& shared) {
  const float least = top_k > 0 ? TopKWeight(tokens, top_k, shared) : 0;
  if (top_p >= 1) return least;
  const auto entry_of = [&](int, float weight) {
    return Entry{BitsOf(weight), weight >= least ? MassOf(weight) : 0};
  };
  const auto wanted_of = [&](uint64_t seen) {
    const uint64_t total = seen + unseen;
    const auto mass = static_cast<uint64_t>(ceil(static_cast<double>(total) * top_p));
    return Max<uint64_t>(1, Min(mass, total));
  };
  return FloatOf(Select(tokens, entry_of, wanted_of, shared));
}

// Lists the tokens whose weight is at least `least`. Returns the mass of the others if
// `weigh_others`, and else 0.
LORAPLEX_DEVICE uint64_t FillShortlist(const WholeRow& row, float own_best, float least,
                                       bool weigh_others, DrawShared& shared) {
  // The margin is far above the rounding of a weight, so no lower logit can reach `least`.
  const float cutoff =
      weigh_others ? -INFINITY : row.largest + row.temperature * (logf(least) - 1e-3f);
  if (ThreadIndex() == 0) shared.num_listed = 0;
  SyncBlock();
  uint64_t others = 0;
  ForEachLogit<8>(row.logits, ThreadIndex(), own_best >= cutoff ? row.size : 0, kDrawThreads,
                  [&](int token, float logit) {
                    if (logit < cutoff) return;
                    const float weight = row.Weight(logit);
                    if (weight >= least) {
                      const uint32_t place = AtomicAdd(&shared.num_listed, 1);
                      if (place < kMostListed) shared.listed[place] = {token, weight};
                    } else {
                      others += MassOf(weight);
                    }
                  });
  SyncBlock();
  return weigh_others ? ReduceBlock<kDrawThreads>(others, Plus(), shared.exchange) : 0;
}

// The token at which the mass of weights from `least` up, in order of id, passes the share `draw`.
// Each turn narrows the range to one warp's piece of it.
LORAPLEX_DEVICE int Invert(const WholeRow& tokens, float least, double draw, DrawShared& shared) {
  int first = 0;
  uint64_t target = 0;
  for (int size = tokens.size; size > 1;) {
    const int piece = Pieces(size, kWarp), begin = first + WarpIndex() * piece;
    uint64_t mass = 0;
    ForEachLogit(tokens.logits, begin + Lane(), Min(begin + piece, first + size), kWarp,
                 [&](int, float logit) {
                   const float weight = tokens.Weight(logit);
                   if (weight >= least) mass += MassOf(weight);
                 });
    mass = ReduceLanes(mass, Plus());
    SyncBlock();
    if (Lane() == 0) shared.of_warp[WarpIndex()] = mass;
    SyncBlock();
    if (size == tokens.size) {
      target = MassBefore(draw, ReduceLanes(shared.of_warp[Lane()], Plus()));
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

// The same for a shortlist, which is in no order. `last` is the vocabulary's last token.
LORAPLEX_DEVICE int Invert(const Shortlist& tokens, int last, float least, double draw,
                           DrawShared& shared) {
  const auto entry_of = [&](int token, float weight) {
    return Entry{static_cast<uint32_t>(last - token), weight >= least ? MassOf(weight) : 0};
  };
  const auto wanted_of = [&](uint64_t total) { return MassBefore(draw, total) + 1; };
  return last - static_cast<int>(Select(tokens, entry_of, wanted_of, shared));
}

// `own_best` is the largest logit of the tokens i, i + kDrawThreads and so on, in thread i.
LORAPLEX_DEVICE int Draw(const WholeRow& row, float own_best, const SamplingParams& params,
                         int position, DrawShared& shared) {
  const double draw = UniformDraw(params.seed, position);
  const int top_k = params.top_k < row.size ? params.top_k : 0;
  const bool only_top_p = top_k <= 0 && params.top_p < 1;
  if (top_k > 0 ? top_k <= kDrawThreads : only_top_p || params.min_p > 0) {
    float least_listed = params.min_p;
    if (top_k > 0 || only_top_p) {
      // The row's k-th weight is at least the k-th of any of its subsets.
      least_listed = TopKWeight(BestOfThreads{row.Weight(own_best)},
                                only_top_p ? kTopPThreads : top_k, shared);
    }
    const uint64_t unseen =
        FillShortlist(row, own_best, fmaxf(least_listed, kLeastWeight), only_top_p, shared);
    const Shortlist listed{shared.listed, static_cast<int>(shared.num_listed)};
    if (listed.size <= kMostListed) {
      const float least = LeastKept(listed, top_k, params.top_p, unseen, shared);
      if (least > 0 || unseen == 0) {
        return Invert(listed, row.size - 1, fmaxf(least, params.min_p), draw, shared);
      }
    }
  }
  const float least = LeastKept(row, top_k, params.top_p, 0, shared);
  return Invert(row, fmaxf(least, params.min_p), draw, shared);
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_DRAW_H_
