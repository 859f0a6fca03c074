// With these functions the lanes of a warp, the warps of a block or the blocks of a grid compute
// together. Every sum has a fixed order.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_COOPERATE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_COOPERATE_H_

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

LORAPLEX_DEVICE float Shuffle(float value, int lane) {
  return FloatOf(Shuffle(BitsOf(value), lane));
}
LORAPLEX_DEVICE uint64_t Shuffle(uint64_t value, int lane) {
  const uint64_t high = Shuffle(static_cast<uint32_t>(value >> 32), lane);
  return high << 32 | Shuffle(static_cast<uint32_t>(value), lane);
}

struct Plus {
  template <typename T>
  LORAPLEX_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  LORAPLEX_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <typename T>
  LORAPLEX_DEVICE T operator()(T a, T b) const {
    return Max(a, b);
  }
};

// Combines the values of each group of `kLanes` neighbours, all of which get the result.
template <int kLanes = kWarp, typename T, typename Combine>
LORAPLEX_DEVICE T ReduceLanes(T value, Combine combine) {
  LORAPLEX_UNROLL
  for (int step = 1; step < kLanes; step *= 2)
    value = combine(value, Shuffle(value, Lane() ^ step));
  return value;
}

// A BlockExchange is the shared memory of the functions below. It is free again when they return.
struct BlockExchange {
  uint64_t of_warp[kWarp];
};

template <int kThreads, typename T, typename Combine>
LORAPLEX_DEVICE T ReduceBlock(T value, Combine combine, BlockExchange& exchange) {
  constexpr int kWarps = kThreads / kWarp;
  value = ReduceLanes<Min(kThreads, kWarp)>(value, combine);
  if constexpr (kWarps > 1) {
    if (Lane() == 0) Store(&exchange.of_warp[WarpIndex()], value);
    SyncBlock();
    value = Load<T>(&exchange.of_warp[Lane() % kWarps]);
    SyncBlock();
    value = ReduceLanes<kWarps>(value, combine);
  }
  return value;
}

// Returns true in the last of `blocks` blocks to call it, which then sees what all of them wrote
// before.
LORAPLEX_DEVICE bool ArrivesLast(int32_t* counter, int blocks, BlockExchange& exchange) {
  SyncBlock();
  if (ThreadIndex() == 0) {
    FenceDevice();
    const bool last = AtomicAdd(reinterpret_cast<uint32_t*>(counter), 1) == blocks - 1u;
    FenceDevice();
    if (last) *counter = 0;
    exchange.of_warp[0] = last;
  }
  SyncBlock();
  const bool last = exchange.of_warp[0] != 0;
  SyncBlock();
  return last;
}

// Orders values from the least up, and equal ones from the highest index down. Never zero.
LORAPLEX_DEVICE uint64_t RankKey(float value, int index) {
  // Adding zero makes one of the two zeros.
  const uint32_t bits = BitsOf(value + 0.0f);
  const uint64_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  return ordered << 32 | ~static_cast<uint32_t>(index);
}
LORAPLEX_DEVICE int IndexOfKey(uint64_t key) { return static_cast<int>(~key); }

// Writes the RMSNorm of columns [first, first + width) of a row, by a block of `kThreads`, or by
// that many neighbours in a warp. A thread's first two octets stay in registers.
template <int kThreads>
LORAPLEX_DEVICE void Normalize(const Rows& x, int row, int first, int width, const RowNorm& norm,
                               BlockExchange& exchange) {
  constexpr int kStep = kThreads * kOctet, kKept = 2;
  const int own = ThreadIndex() % kThreads * kOctet;
  RawOctet kept[kKept], weights[kKept];
  LORAPLEX_UNROLL
  for (int i = 0; i < kKept; ++i) {
    const int column = own + i * kStep;
    kept[i] = Fetch(x, row, first + column, width - column);
    weights[i] = Fetch(norm.weight + column, width - column);
  }
  const auto for_each_octet = [&](const auto& visit) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kKept; ++i) visit(own + i * kStep, Decode(kept[i], x.type), weights[i]);
    LORAPLEX_ROLLED
    for (int column = own + kKept * kStep; column < width; column += kStep) {
      const RawOctet more = Fetch(norm.weight + column, width - column);
      visit(column, Read(x, row, first + column, width - column), more);
    }
  };
  float squares = 0;
  for_each_octet([&](int, const Octet& values, const RawOctet&) {
    LORAPLEX_UNROLL
    for (const float value : values.at) squares += value * value;
  });
  squares = ReduceBlock<kThreads>(squares, Plus(), exchange);
  const float inverse = 1 / sqrtf(squares / static_cast<float>(width) + norm.epsilon);
  for_each_octet([&](int column, Octet values, const RawOctet& factors) {
    Scale(values, inverse);
    Scale(values, Decode(factors));
    Write(norm.out, row, first + column, width - column, values);
  });
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_COOPERATE_H_
