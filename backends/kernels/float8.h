// The 8-bit floats of a KV cache are e4m3, with no scale. They have a sign, four bits of exponent
// and three of fraction, no infinity, and NaN where the seven are all set.

#ifndef LORAPLEX_BACKENDS_KERNELS_FLOAT8_H_
#define LORAPLEX_BACKENDS_KERNELS_FLOAT8_H_

#include <bit>
#include <cstdint>

namespace loraplex {

enum class Float8 : uint8_t {};

inline constexpr float kLargestFloat8 = 448;

// Returns the nearest Float8, or the even one of two. Values beyond the range get its end, and NaN
// stays NaN.
constexpr Float8 NearestFloat8(float value) {
  if (value != value) return Float8{0x7f};
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31;
  const float unbounded = sign != 0 ? -value : value;
  const float size = unbounded < kLargestFloat8 ? unbounded : kLargestFloat8;
  const auto bits = std::bit_cast<uint32_t>(size);
  // Subnormals count in steps of 2^-9, as does the last bit of 2^14.
  const uint32_t code = size < 0x1p-6f ? std::bit_cast<uint32_t>(size + 0x1p14f) & 0xf
                                       : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return static_cast<Float8>(sign << 7 | code);
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_FLOAT8_H_
