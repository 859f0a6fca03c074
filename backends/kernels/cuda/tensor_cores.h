// Products on tensor cores, from operands that lanes load as whole packs.
//
// A dot product does not depend on the order of its terms. So member t of a quad takes the t-th 16
// bytes of its rows, whatever place Mma gives them, and both operands agree.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TENSOR_CORES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TENSOR_CORES_H_

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

// Mma for float32. Each operand is the sum of two TF32 numbers, which keeps about 21 bits.
LORAPLEX_DEVICE void MmaFloat32(float (&sums)[4], const Pack& a, const Words<2>& b) {
  Pack a_high, a_low;
  Words<2> b_high, b_low;
  const auto split = [](uint32_t bits, uint32_t& high, uint32_t& low) {
    high = RoundToTf32(FloatOf(bits));
    low = RoundToTf32(FloatOf(bits) - FloatOf(high));
  };
  LORAPLEX_UNROLL
  for (int i = 0; i < 4; ++i) split(a.word[i], a_high.word[i], a_low.word[i]);
  LORAPLEX_UNROLL
  for (int i = 0; i < 2; ++i) split(b.word[i], b_high.word[i], b_low.word[i]);
  // Tensor cores truncate their sums, so the long sum is kept outside them.
  float step[4] = {};
  Mma<Tf32>(step, a_low, b_high);
  Mma<Tf32>(step, a_high, b_low);
  Mma<Tf32>(step, a_high, b_high);
  LORAPLEX_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] += step[i];
}

// sums += A B^T over 64 bytes of each row. `upper` and `lower` are from A's rows g and g + 8, and
// `b` is from B's row g.
template <typename T, typename Sum>
LORAPLEX_DEVICE void MultiplyPacks(Sum (&sums)[4], const Pack& upper, const Pack& lower,
                                   const Pack& b) {
  LORAPLEX_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const Pack a_words = {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}};
    const Words<2> b_words = {{b.word[i], b.word[i + 1]}};
    if constexpr (std::is_same_v<T, float>) {
      MmaFloat32(sums, a_words, b_words);
    } else {
      Mma<T>(sums, a_words, b_words);
    }
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TENSOR_CORES_H_
