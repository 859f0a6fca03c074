// LoRA's shrink, t = scale * x A^T. A is row-major and vectors run along its rows, so no rank is
// padded. Each lane sums in order of input and the lanes are then added in one fixed order,
// whatever the tile's shape.

#include <cstdint>

#include "backends/kernels/cpu/linear_plan.h"
#include "hwy/cache_control.h"

// Highway includes this file once for each instruction set.
#if defined(LORAPLEX_BACKENDS_KERNELS_CPU_SHRINK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LORAPLEX_BACKENDS_KERNELS_CPU_SHRINK_INL_H_
#undef LORAPLEX_BACKENDS_KERNELS_CPU_SHRINK_INL_H_
#else
#define LORAPLEX_BACKENDS_KERNELS_CPU_SHRINK_INL_H_
#endif

#include "backends/kernels/cpu/vector-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

// t[r][t_offset + j] = scale * x[r] . a[j]. Meanwhile it fetches as much again from `upcoming`.
template <int kRows, int kRanks, typename T>
HWY_NOINLINE void ShrinkTile(const float* const* x_rows, const T* a, const T* upcoming,
                             int64_t inputs, float scale, float* const* t, int64_t t_offset) {
  const float* x[kRows];
  Vector sums[kRows][kRanks];
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    x[r] = x_rows[r];
    HWY_UNROLL(8) for (int j = 0; j < kRanks; ++j) sums[r][j] = hn::Zero(Floats());
  }
  ForEachVector(inputs, [&](int64_t k, int64_t count) HWY_ATTR __attribute__((always_inline)) {
    hwy::Prefetch(upcoming + kRanks * k);
    HWY_UNROLL(8) for (int j = 0; j < kRanks; ++j) {
      const Vector weights = LoadFloats(a + j * inputs + k, count);
      HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
        sums[r][j] = hn::MulAdd(LoadFloats(x[r] + k, count), weights, sums[r][j]);
      }
    }
  });
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(8) for (int j = 0; j < kRanks; ++j) {
      t[r][t_offset + j] = scale * hn::ReduceSum(Floats(), sums[r][j]);
    }
  }
}

// Shrinks `kRows` rows for every part, while they are in the L1 cache. `next_a` is read after them.
template <int kRows, typename T>
void ShrinkRows(const float* const* x, const LoraRecord* records, int64_t parts, int64_t inputs,
                const void* next_a, float* const* t) {
  constexpr int kRanks = 4;
  int64_t offset = 0;
  const LoraRecord* previous = nullptr;
  for (int64_t part = 0; part < parts; ++part) {
    for (const LoraRecord* record = &records[part]; record; record = record->next) {
      const T* a = static_cast<const T*>(record->a);
      const float scale = record->strength * record->scale;
      int64_t j = 0;
      // An adapter on a fused gate and up has one A for both.
      if (previous && previous->a == a && previous->strength * previous->scale == scale) {
        j = record->rank;
        for (int r = 0; r < kRows; ++r) std::copy_n(t[r] + offset - j, j, t[r] + offset);
      }
      const T* after = static_cast<const T*>(part + 1 < parts ? records[part + 1].a : next_a);
      const auto upcoming = [&](int64_t rank) {
        return rank < record->rank || !after ? a + rank * inputs : after;
      };
      for (; j + kRanks <= record->rank; j += kRanks) {
        ShrinkTile<kRows, kRanks>(x, a + j * inputs, upcoming(j + kRanks), inputs, scale, t,
                                  offset + j);
      }
      for (; j < record->rank; ++j) {
        ShrinkTile<kRows, 1>(x, a + j * inputs, upcoming(j + 1), inputs, scale, t, offset + j);
      }
      offset += record->rank;
      previous = record;
    }
  }
}

template <typename T>
void ShrinkRun(const LinearPlan& plan, size_t index, int64_t parts, int64_t inputs) {
  const LinearPlan::Run& run = plan.runs()[index];
  const void* next_a = plan.runs()[std::min(index + 1, plan.runs().size() - 1)].records->a;
  // 3 rows by 4 ranks take 12 sums, 3 inputs and a weight: all 16 registers of AVX2.
  constexpr int kRows = 3;
  const int64_t end = run.first + run.count;
  int64_t row = run.first;
  for (; row + kRows <= end; row += kRows) {
    ShrinkRows<kRows, T>(plan.x() + row, run.records, parts, inputs, next_a, plan.shrunk() + row);
  }
  for (; row < end; ++row) {
    ShrinkRows<1, T>(plan.x() + row, run.records, parts, inputs, next_a, plan.shrunk() + row);
  }
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_SHRINK_INL_H_
