// Converts the Float8 codes of a KV cache, four at a time. From sm_89 on, the device has
// instructions for that. Older ones, and the emulation, move bits.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CODES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CODES_H_

#include <cstdint>

#include "backends/kernels/cuda/values.h"
#include "backends/kernels/float8.h"

namespace loraplex::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890

LORAPLEX_DEVICE float WidenedKvUnit() { return 1; }

LORAPLEX_DEVICE uint32_t SwapMiddleBytes(uint32_t word) { return __byte_perm(word, 0, 0x3120); }

LORAPLEX_DEVICE Words<2> WidenKvCodes(uint32_t codes) {
  Words<2> pairs;
  LORAPLEX_UNROLL
  for (int i = 0; i < 2; ++i) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pairs.word[i])
        : "h"(static_cast<uint16_t>(codes >> (16 * i))));
  }
  return pairs;
}

LORAPLEX_DEVICE Words<2> WidenAlternateKvCodes(uint32_t codes) {
  return WidenKvCodes(SwapMiddleBytes(codes));
}

LORAPLEX_DEVICE uint32_t RoundToKvCodes(float first, float second) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
}

#else

// A code's value is this many times the float16 that it is widened to.
LORAPLEX_DEVICE float WidenedKvUnit() { return 256; }

// Returns codes 0 and 2 as a pair of float16, and then codes 1 and 3.
LORAPLEX_DEVICE Words<2> WidenAlternateKvCodes(uint32_t codes) {
  Words<2> pairs;
  LORAPLEX_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32_t top = codes << (8 - 8 * i), sizes = top >> 1 & 0x3f803f80;
    // Only NaN's code carries into the exponent's first bit.
    pairs.word[i] = (top & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
  }
  return pairs;
}

// Returns the four codes as float16, in their order.
LORAPLEX_DEVICE Words<2> WidenKvCodes(uint32_t codes) {
  return WidenAlternateKvCodes((codes & 0xff0000ff) | (codes >> 8 & 0xff00) |
                               (codes << 8 & 0xff0000));
}

// Returns the NearestFloat8 of both values, with the first in the lowest byte.
LORAPLEX_DEVICE uint32_t RoundToKvCodes(float first, float second) {
  return static_cast<uint32_t>(NearestFloat8(first)) | static_cast<uint32_t>(NearestFloat8(second))
                                                           << 8;
}

#endif

LORAPLEX_DEVICE Pack WidenKvCodes(const Words<2>& codes) {
  const Words<2> low = WidenKvCodes(codes.word[0]), high = WidenKvCodes(codes.word[1]);
  return {{low.word[0], low.word[1], high.word[0], high.word[1]}};
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CODES_H_
