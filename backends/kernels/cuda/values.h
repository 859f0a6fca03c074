// These functions move values between memory and registers, 16 bytes at a time wherever alignment
// allows.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_VALUES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_VALUES_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/primitives.h"

namespace loraplex::cuda {

inline constexpr float kLog2E = 1.44269504f;

// Min and Max take values, as device code cannot refer to a host constant.
template <typename T>
constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T Max(T a, T b) {
  return a < b ? b : a;
}
constexpr int Pieces(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

LORAPLEX_DEVICE int Lane() { return ThreadIndex() & (kWarp - 1); }
LORAPLEX_DEVICE int WarpIndex() { return ThreadIndex() >> 5; }
// The g and t of primitives.h.
LORAPLEX_DEVICE int Quad() { return Lane() >> 2; }
LORAPLEX_DEVICE int InQuad() { return Lane() & 3; }

// Returns visit(T()) for the element type of a float dtype.
template <typename Visit>
LaunchStatus WithFloatType(DType type, const Visit& visit) {
  if (type == DType::kBFloat16) return visit(BFloat16());
  if (type == DType::kFloat16) return visit(Float16());
  return visit(float());
}

template <int kBytes>
using UnsignedOfSize =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

template <typename T>
LORAPLEX_DEVICE bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0;
}

// A Whole stands in place of a count, and says that all elements are there, and aligned. That saves
// the instructions that check.
struct Whole {
  constexpr Whole operator-(int) const { return {}; }
};

template <int kWords, typename T>
LORAPLEX_DEVICE Words<kWords> FetchWords(const T* from, Whole) {
  return Load<Words<kWords>>(from);
}
template <int kWords, typename T>
LORAPLEX_DEVICE void StoreWords(T* to, Whole, const Words<kWords>& words) {
  Store(to, words);
}

// Loads the first `count` elements that fit in the words, and zeros after. `count` may be negative.
template <int kWords, typename T>
LORAPLEX_DEVICE Words<kWords> FetchWords(const T* from, int count) {
  constexpr int kPerWord = 4 / sizeof(T);
  Words<kWords> out = {};
  if (count >= kWords * kPerWord && IsAligned<Words<kWords>>(from)) {
    out = Load<Words<kWords>>(from);
  } else if (count > 0) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kWords * kPerWord; ++i) {
      if (i >= count) continue;
      const uint32_t bits = Load<UnsignedOfSize<sizeof(T)>>(from + i);
      out.word[i / kPerWord] |= bits << (i % kPerWord * 32 / kPerWord);
    }
  }
  return out;
}

template <int kWords, typename T>
LORAPLEX_DEVICE void StoreWords(T* to, int count, const Words<kWords>& words) {
  constexpr int kPerWord = 4 / sizeof(T);
  if (count >= kWords * kPerWord && IsAligned<Words<kWords>>(to)) {
    Store(to, words);
  } else if (count > 0) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kWords * kPerWord; ++i) {
      const uint32_t bits = words.word[i / kPerWord] >> (i % kPerWord * 32 / kPerWord);
      if (i < count) Store(to + i, static_cast<UnsignedOfSize<sizeof(T)>>(bits));
    }
  }
}

// Element i of words that hold floats of type T.
template <typename T, int kWords>
LORAPLEX_DEVICE float Widen(const Words<kWords>& words, int i) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return FloatOf(i % 2 == 0 ? words.word[i / 2] << 16 : words.word[i / 2] & 0xffff0000);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return WidenFloat16(static_cast<uint16_t>(words.word[i / 2] >> (i % 2 * 16)));
  } else {
    return FloatOf(words.word[i]);
  }
}

// The kernels that are bound by memory take their types at run time, and a thread takes eight
// columns. Fetching is apart from decoding, so that several loads can be in flight.
inline constexpr int kOctet = 8;

struct RawOctet {
  Pack low;
  Pack high;  // Only for types of four bytes.
};

struct Octet {
  float at[kOctet];
};

// Returns whether every row starts at a multiple of 16 bytes. An absent matrix passes.
inline bool HasAlignedOctets(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % sizeof(Pack) == 0 && rows.stride % kOctet == 0;
}

template <typename T>
LORAPLEX_DEVICE T* Address(const Rows& rows, int64_t row, int64_t column) {
  return static_cast<T*>(rows.data) + (row * rows.stride + column);
}

template <typename Count>
LORAPLEX_DEVICE RawOctet Fetch(const float* from, Count count) {
  return {FetchWords<4>(from, count), FetchWords<4>(from + 4, count - 4)};
}

// Loads up to `count` columns from `column` on.
template <typename Count>
LORAPLEX_DEVICE RawOctet Fetch(const Rows& rows, int64_t row, int column, Count count) {
  if (ElementBytes(rows.type) == 4) return Fetch(Address<float>(rows, row, column), count);
  return {FetchWords<4>(Address<uint16_t>(rows, row, column), count), {}};
}

LORAPLEX_DEVICE Octet Decode(const RawOctet& raw, DType type = DType::kFloat32) {
  Octet out;
  if (type == DType::kBFloat16) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kOctet; ++i) out.at[i] = Widen<BFloat16>(raw.low, i);
  } else if (type == DType::kFloat16) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kOctet; ++i) out.at[i] = Widen<Float16>(raw.low, i);
  } else {
    LORAPLEX_UNROLL
    for (int i = 0; i < kOctet; ++i) out.at[i] = Widen<float>(i < 4 ? raw.low : raw.high, i % 4);
  }
  return out;
}

LORAPLEX_DEVICE RawOctet Encode(const Octet& values, DType type) {
  RawOctet raw = {};
  LORAPLEX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float first = values.at[2 * i], second = values.at[2 * i + 1];
    raw.low.word[i] = type == DType::kBFloat16  ? RoundPair<BFloat16>(first, second)
                      : type == DType::kFloat16 ? RoundPair<Float16>(first, second)
                                                : BitsOf(values.at[i]);
    raw.high.word[i] = BitsOf(values.at[4 + i]);
  }
  return raw;
}

template <typename Count>
LORAPLEX_DEVICE void Put(const Rows& rows, int64_t row, int column, Count count,
                         const RawOctet& raw) {
  if (ElementBytes(rows.type) == 4) {
    float* const to = Address<float>(rows, row, column);
    StoreWords(to, count, raw.low);
    StoreWords(to + 4, count - 4, raw.high);
  } else {
    StoreWords(Address<uint16_t>(rows, row, column), count, raw.low);
  }
}

template <typename Count>
LORAPLEX_DEVICE Octet Read(const float* from, Count count) {
  return Decode(Fetch(from, count));
}
template <typename Count>
LORAPLEX_DEVICE Octet Read(const Rows& rows, int64_t row, int column, Count count) {
  return Decode(Fetch(rows, row, column, count), rows.type);
}
template <typename Count>
LORAPLEX_DEVICE void Write(const Rows& rows, int64_t row, int column, Count count,
                           const Octet& values) {
  Put(rows, row, column, count, Encode(values, rows.type));
}

// sums += factor * values
LORAPLEX_DEVICE void Add(Octet& sums, const Octet& values, float factor = 1) {
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) sums.at[i] += factor * values.at[i];
}
LORAPLEX_DEVICE void Scale(Octet& values, float factor) {
  LORAPLEX_UNROLL
  for (float& value : values.at) value *= factor;
}
LORAPLEX_DEVICE void Scale(Octet& values, const Octet& factors) {
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) values.at[i] *= factors.at[i];
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_VALUES_H_
