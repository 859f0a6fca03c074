// The host's twin of ../primitives.h, which says what each function means. The layouts of the
// warp's matrix operations are those of MMA_Traits and Copy_Traits in CUTLASS.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_EMULATION_PRIMITIVES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_EMULATION_PRIMITIVES_H_

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <thread>
#include <type_traits>

#include "backends/kernels/cuda/emulation/machine.h"
#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/primitive_types.h"

#define LORAPLEX_DEVICE inline
#define LORAPLEX_UNROLL
#define LORAPLEX_ROLLED

namespace loraplex::cuda {

template <typename K>
LaunchStatus Launch(Dim grid, const typename K::Args& args, Stream) {
  static_assert(sizeof(typename K::Shared) <= kMaxSharedBytes);
  return emulation::RunGrid(grid, K::kThreads, sizeof(typename K::Shared), [&](void* shared) {
    K::Run(args, *static_cast<typename K::Shared*>(shared));
  });
}

inline int ThreadIndex() { return emulation::CurrentPlace().thread; }
inline Dim BlockIndex() { return emulation::CurrentPlace().block; }
inline Dim GridSize() { return emulation::CurrentPlace().grid; }

inline void Expect(bool kept, const char* rule) {
  if (!kept) emulation::Fail(rule);
}

inline uint32_t BitsOf(float value) { return std::bit_cast<uint32_t>(value); }
inline float FloatOf(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int CountBits(uint32_t bits) { return std::popcount(bits); }

inline uint32_t MaskAndSet(uint32_t bits, uint32_t mask, uint32_t set) {
  return (bits & mask) | set;
}

inline void Prefetch(const void*) {}

inline float QuickExp2(float value) { return std::exp2(value); }
inline float QuickInverse(float value) { return 1 / value; }

inline uint32_t RoundToTf32(float value) {
  return value != value ? 0x7fffe000 : (BitsOf(value) + 0x1000) & 0xffffe000;
}

inline float WidenFloat16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00) == 0x7c00) return FloatOf(sign | 0x7f800000 | rest);
  return FloatOf(sign | rest) * 0x1p112f;
}

namespace emulation {

inline void ExpectAligned(const void* address, size_t bytes) {
  Expect(reinterpret_cast<uintptr_t>(address) % bytes == 0, "a misaligned access");
}

template <typename T>
uint32_t Round(float value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  } else {
    const uint32_t bits = BitsOf(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

// Element i of a word, as the tensor cores read it.
template <typename T>
auto Element(uint32_t word, int i) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return FloatOf(word >> (16 * i) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return WidenFloat16(static_cast<uint16_t>(word >> (16 * i)));
  } else if constexpr (std::is_same_v<T, Tf32>) {
    return FloatOf(word & 0xffffe000);
  } else {
    return static_cast<int32_t>(word << (24 - 8 * i)) >> 24;
  }
}

using Lanes = std::span<void* const, kWarp>;

template <typename Operands>
Operands& Of(Lanes lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

struct ShuffleOperands {
  static void Run(Lanes lanes) {
    for (int i = 0; i < kWarp; ++i) {
      auto& mine = Of<ShuffleOperands>(lanes, i);
      mine.result = Of<ShuffleOperands>(lanes, mine.lane & (kWarp - 1)).value;
    }
  }

  uint32_t value;
  int lane;
  uint32_t result = 0;
};

inline void RunBallot(Lanes lanes) {
  uint32_t votes = 0;
  for (int i = 0; i < kWarp; ++i) votes |= Of<uint32_t>(lanes, i) << i;
  for (int i = 0; i < kWarp; ++i) Of<uint32_t>(lanes, i) = votes;
}

struct TransposeOperands {
  static void Run(Lanes lanes) {
    for (int lane = 0; lane < kWarp; ++lane) {
      const int g = lane / 4, t = lane % 4;
      const auto at = [&](int row) -> uint32_t { return Of<TransposeOperands>(lanes, row).row[g]; };
      for (int m = 0; m < 4; ++m) {
        Of<TransposeOperands>(lanes, lane).result.word[m] =
            at(8 * m + 2 * t) | at(8 * m + 2 * t + 1) << 16;
      }
    }
  }

  std::array<uint16_t, 8> row;
  Pack result = {};
};

template <typename T, typename Sum>
struct MmaOperands {
  static void Run(Lanes lanes) {
    constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
    Sum rows[16][kDepth], columns[kDepth][8], products[16][8] = {};
    for (int lane = 0; lane < kWarp; ++lane) {
      const auto& of = Of<MmaOperands>(lanes, lane);
      const int g = lane / 4, t = lane % 4;
      for (int i = 0; i < kPerWord; ++i) {
        for (int w = 0; w < 4; ++w) {
          rows[g + w % 2 * 8][(t + w / 2 * 4) * kPerWord + i] = Element<T>(of.a.word[w], i);
        }
        for (int w = 0; w < 2; ++w) {
          columns[(t + w * 4) * kPerWord + i][g] = Element<T>(of.b.word[w], i);
        }
      }
    }
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < kDepth; ++k) {
        for (int n = 0; n < 8; ++n) products[m][n] += rows[m][k] * columns[k][n];
      }
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      Sum* const out = Of<MmaOperands>(lanes, lane).sums;
      for (int i = 0; i < 4; ++i) out[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }

  Sum* sums;
  Pack a;
  Words<2> b;
};

}  // namespace emulation

inline void SyncBlock() { emulation::BlockBarrier(); }

inline uint32_t Shuffle(uint32_t value, int lane) {
  emulation::ShuffleOperands mine{value, lane};
  emulation::WarpCollective(&decltype(mine)::Run, &mine);
  return mine.result;
}

inline uint32_t Ballot(bool vote) {
  uint32_t mine = vote;
  emulation::WarpCollective(emulation::RunBallot, &mine);
  return mine;
}

template <typename Value>
Value Load(const void* from) {
  emulation::ExpectAligned(from, sizeof(Value));
  Value value;
  std::memcpy(&value, from, sizeof(Value));
  return value;
}

template <typename Value>
void Store(void* to, const Value& value) {
  emulation::ExpectAligned(to, sizeof(Value));
  std::memcpy(to, &value, sizeof(Value));
}

inline void CopyAsync(void* to, const void* from, bool valid) {
  emulation::ExpectAligned(to, sizeof(Pack));
  emulation::ExpectAligned(from, sizeof(Pack));
  Expect(emulation::IsShared(to, sizeof(Pack)), "a copy goes outside shared memory");
  Expect(from != nullptr && !emulation::IsShared(from, 1), "a copy is not from global memory");
  emulation::QueueCopy(to, valid ? from : nullptr);
}
inline void CommitCopies() { emulation::CommitQueuedCopies(); }
template <int kPending>
void WaitForCopies() {
  emulation::LandCopies(kPending);
}

inline Pack LoadTransposed(const void* row) {
  Expect(emulation::IsShared(row, sizeof(Pack)), "a matrix is outside shared memory");
  emulation::TransposeOperands mine{Load<std::array<uint16_t, 8>>(row)};
  emulation::WarpCollective(&decltype(mine)::Run, &mine);
  return mine.result;
}

template <typename T, typename Sum>
void Mma(Sum (&sums)[4], const Pack& a, const Words<2>& b) {
  emulation::MmaOperands<T, Sum> mine{sums, a, b};
  emulation::WarpCollective(&decltype(mine)::Run, &mine);
}

template <typename T>
uint32_t RoundPair(float first, float second) {
  return emulation::Round<T>(first) | emulation::Round<T>(second) << 16;
}

template <typename T>
uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  using emulation::Element;
  return RoundPair<T>(Element<T>(a, 0) - Element<T>(b, 0), Element<T>(a, 1) - Element<T>(b, 1));
}

template <typename T>
uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  using emulation::Element;
  return RoundPair<T>(Element<T>(a, 0) * Element<T>(b, 0), Element<T>(a, 1) * Element<T>(b, 1));
}

inline uint32_t AtomicAdd(uint32_t* to, uint32_t amount) { return (*to += amount) - amount; }
inline void FenceDevice() {}

inline void Release(uint64_t* to, uint64_t value) { std::atomic_ref(*to).store(value); }
inline uint64_t Acquire(const uint64_t* from) {
  return std::atomic_ref(*const_cast<uint64_t*>(from)).load();
}

// Only a waiting thread asks, so it lets its peers run.
inline bool IsRaised(int32_t* flag) {
  std::this_thread::yield();
  return std::atomic_ref(*flag).load() != 0;
}
inline void Raise(int32_t* flag) { std::atomic_ref(*flag).store(1); }

inline int64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_EMULATION_PRIMITIVES_H_
