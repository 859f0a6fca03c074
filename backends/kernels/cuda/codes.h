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

// The same as elements of type T. `high` is for floats alone.
template <typename T, int kBits>
LORAPLEX_DEVICE RawOctet CodesAs(const Codes<kBits>& codes, uint32_t zero, bool float8) {
  if constexpr (std::is_same_v<T, float>) {
    return Encode(CodesAsFloats<kBits>(codes, zero, float8), DType::kFloat32);
  } else if constexpr (kBits == 8) {
    return Encode(CodesAsFloats<kBits>(codes, zero, float8),
                  std::is_same_v<T, BFloat16> ? DType::kBFloat16 : DType::kFloat16);
  } else {
    // Twice 128 or 1024, whose last bit counts 1.
    constexpr uint32_t kIntegers = std::is_same_v<T, BFloat16> ? 0x43004300 : 0x64006400;
    RawOctet out = {};
    LORAPLEX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = MaskAndSet(codes.word[0] >> NibbleShift(2 * i), 0x000f000f, kIntegers);
      out.low.word[i] = SubtractPairs<T>(pair, kIntegers | zero * 0x10001);
    }
    return out;
  }
}

// Returns 4-bit floats as elements of type T. A code's exponent and fraction become the last bits
// of T's exponent and the first of its fraction, and a power of two then corrects the bias.
template <typename T>
LORAPLEX_DEVICE RawOctet Float4As(const Codes<4>& codes) {
  if constexpr (std::is_same_v<T, float>) {
    return Encode(Decode(Float4As<BFloat16>(codes), DType::kBFloat16), DType::kFloat32);
  } else {
    constexpr bool kBFloat16 = std::is_same_v<T, BFloat16>;
    constexpr int kShift = kBFloat16 ? 6 : 9;
    // Twice 2^126 or 2^14.
    constexpr uint32_t kFactors = kBFloat16 ? 0x7e807e80 : 0x74007400;
    RawOctet out = {};
    LORAPLEX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = codes.word[0] >> NibbleShift(2 * i);
      const uint32_t bits = MaskAndSet(pair << 12, 0x80008000, (pair & 0x00070007) << kShift);
      out.low.word[i] = MultiplyPairs<T>(bits, kFactors);
    }
    return out;
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_CODES_H_
