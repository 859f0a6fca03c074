// Decodes weight-only codes in registers. A code less its zero point is exact in every float type,
// so scales can be applied to float32 sums.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_CODES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_CODES_H_

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/values.h"
#include "backends/kernels/cuda/weight_layout.h"

namespace loraplex::cuda {

// Eight neighbouring places of a row.
template <int kBits>
using Codes = Words<kBits / 4>;

// `float8` tells 8-bit floats from 8-bit integers.
template <int kBits>
LORAPLEX_DEVICE Octet CodesAsFloats(const Codes<kBits>& codes, uint32_t zero, bool float8) {
  // 2^23, whose last bit counts 1.
  constexpr uint32_t kInteger = 0x4b000000;
  Octet out;
  if (kBits == 8 && float8) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      // The sign stays on top, and the rest moves under an exponent whose bias is 120 higher.
      const auto top = static_cast<int32_t>(codes.word[i * kBits / 32] << (24 - i % 4 * 8));
      out.at[i] = FloatOf(static_cast<uint32_t>(top >> 4) & 0x87f00000) * 0x1p120f;
    }
    return out;
  }
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t code = codes.word[i * kBits / 32] >> (kBits == 4 ? NibbleShift(i) : i % 4 * 8);
    out.at[i] = FloatOf(MaskAndSet(code, (1 << kBits) - 1, kInteger)) - FloatOf(kInteger | zero);
  }
  return out;
}

// Twice 128 or 1024, whose last bit counts 1.
template <typename T>
inline constexpr uint32_t kIntegerPair = std::is_same_v<T, BFloat16> ? 0x43004300 : 0x64006400;

// The low bytes of a word's halves, less kInt8Bias. bfloat16 has room for seven bits under 128, and
// the eighth decides whether 128 or 256 is taken off.
LORAPLEX_DEVICE uint32_t SignedBytePair(uint32_t pair) {
  return SubtractPairs<BFloat16>(MaskAndSet(pair, 0x007f007f, 0x43004300),
                                 MaskAndSet(pair, 0x00800080, 0x43804380));
}

// A stored zero point in the form in which CodesAs takes it.
template <typename T, Coding kCoding>
LORAPLEX_DEVICE uint32_t ZeroPoint(uint32_t zero) {
  if constexpr (std::is_same_v<T, float>) {
    return zero;
  } else if constexpr (std::is_same_v<T, BFloat16> && kCoding == Coding::kInt8) {
    return SignedBytePair(zero * 0x10001);
  } else {
    return kIntegerPair<T> | zero * 0x10001;
  }
}

// Places 2i and 2i + 1 of the eight, as 16-bit floats.
template <typename T, Coding kCoding>
LORAPLEX_DEVICE uint32_t CodePair(const Codes<CodeBits(kCoding)>& codes, int i, uint32_t zero) {
  constexpr bool kBrain = std::is_same_v<T, BFloat16>;
  if constexpr (kCoding == Coding::kUInt4) {
    const uint32_t pair = codes.word[0] >> NibbleShift(2 * i);
    return SubtractPairs<T>(MaskAndSet(pair, 0x000f000f, kIntegerPair<T>), zero);
  } else if constexpr (kCoding == Coding::kInt8) {
    const uint32_t pair = PickBytes(codes.word[i / 2], 0x64, i % 2 == 0 ? 0x4140 : 0x4342);
    return SubtractPairs<T>(kBrain ? SignedBytePair(pair) : pair, zero);
  } else {
    // The sign stays on top, and the rest moves under an exponent whose bias is 120 or 8 higher.
    const uint32_t pair = PickBytes(codes.word[i / 2], 0, i % 2 == 0 ? 0x9180 : 0xb3a2);
    return kBrain ? MultiplyPairs<T>(pair << 4 & 0x87f087f0, 0x7b807b80)
                  : MultiplyPairs<T>(pair << 7 & 0xbf80bf80, 0x5c005c00);
  }
}

// CodesAsFloats as elements of type T. `high` is for floats alone.
template <typename T, Coding kCoding>
LORAPLEX_DEVICE RawOctet CodesAs(const Codes<CodeBits(kCoding)>& codes, uint32_t zero) {
  if constexpr (std::is_same_v<T, float>) {
    return Encode(CodesAsFloats<CodeBits(kCoding)>(codes, zero, kCoding == Coding::kFloat8),
                  DType::kFloat32);
  } else {
    RawOctet out = {};
    LORAPLEX_UNROLL
    for (int i = 0; i < 4; ++i) out.low.word[i] = CodePair<T, kCoding>(codes, i, zero);
    return out;
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_CODES_H_
