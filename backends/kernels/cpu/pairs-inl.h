// This file has the arithmetic of AVX-512 BF16, whose lanes each hold two bfloat16 for consecutive
// inputs. A pair is as large as a float, so loops load and broadcast it as one.

#include <algorithm>
#include <cstdint>

// Highway includes this file once for each instruction set.
#if defined(LORAPLEX_BACKENDS_KERNELS_CPU_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LORAPLEX_BACKENDS_KERNELS_CPU_PAIRS_INL_H_
#undef LORAPLEX_BACKENDS_KERNELS_CPU_PAIRS_INL_H_
#else
#define LORAPLEX_BACKENDS_KERNELS_CPU_PAIRS_INL_H_
#endif

#include "backends/kernels/cpu/vector-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

// Only this instruction set is given weights in pairs, and only if the CPU has the two instructions
// below. They are in assembly because Highway has them only in a further instruction set, for which
// all kernels would be compiled once more. It also has VNNI's products of four bytes to a lane.
inline constexpr bool kHasDotProducts = HWY_TARGET == HWY_AVX3_DL;

struct Pair {
  hwy::bfloat16_t halves[2];
};

template <typename T>
inline constexpr bool kIsPair = hwy::IsSame<T, Pair>();

// This is the type of the values that an element of type T holds.
template <typename T>
using Unpaired = hwy::If<kIsPair<T>, hwy::bfloat16_t, T>;

// Returns how many elements of type T hold `values` values.
template <typename T>
constexpr int64_t ElementsFor(int64_t values) {
  return kIsPair<T> ? (values + 1) >> 1 : values;
}

using BFloat16s = hn::Repartition<hwy::bfloat16_t, Floats>;

// Loads `count` bfloat16, at most two vectors' lanes. Others are zero.
HWY_INLINE Vector LoadPairs(const hwy::bfloat16_t* from, int64_t count) {
  return hn::BitCast(Floats(), count >= 2 * kLanes ? hn::LoadU(BFloat16s(), from)
                                                   : hn::LoadN(BFloat16s(), from, count));
}

// Does the same with floats, which it rounds to the nearest, and to even in a tie.
HWY_INLINE Vector LoadPairs(const float* from, int64_t count) {
  const Vector low = LoadFloats(from, count);
  const Vector high = LoadFloats(from + kLanes, std::max<int64_t>(count - kLanes, 0));
#if HWY_TARGET == HWY_AVX3_DL
  Vector pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs.raw) : "v"(low.raw), "v"(high.raw));
  return pairs;
#else
  return hn::BitCast(Floats(), hn::OrderedDemote2To(BFloat16s(), low, high));
#endif
}

// Returns sums + a * b, where the lanes of `a` and `b` hold what elements of type T load as.
template <typename T>
HWY_INLINE Vector AddProducts(Vector a, Vector b, Vector sums) {
#if HWY_TARGET == HWY_AVX3_DL
  if constexpr (kIsPair<T>) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }
#else
  static_assert(!kIsPair<T>);
#endif
  return hn::MulAdd(a, b, sums);
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PAIRS_INL_H_
