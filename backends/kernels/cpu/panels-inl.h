// The one matrix product behind base weights, LoRA's expand and attention.
//
// The right-hand matrix is stored in panels of kPanel columns, each [depth, kPanel]. Every output
// is one chain of multiply-adds in order of depth, whatever the tile's shape, so its bits do not
// depend on the other rows or on how the work is split.

#include <cstdint>

#include "backends/kernels/records.h"
#include "hwy/cache_control.h"

// Highway includes this file once for each instruction set.
#if defined(LORAPLEX_BACKENDS_KERNELS_CPU_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LORAPLEX_BACKENDS_KERNELS_CPU_PANELS_INL_H_
#undef LORAPLEX_BACKENDS_KERNELS_CPU_PANELS_INL_H_
#else
#define LORAPLEX_BACKENDS_KERNELS_CPU_PANELS_INL_H_
#endif

#include "backends/kernels/cpu/vector-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

// Two vectors of floats, which one load of bf16 fills.
inline constexpr int64_t kPanel = 2 * kLanes;
// 6 rows take 12 sums, 2 weights, an input and a mask: all 16 registers of AVX2.
inline constexpr int64_t kTileRows = 6;

// Where a matrix of `depth` keeps the element of `column` at depth 0. Each depth adds kPanel.
// bf16 pairs column i with column kLanes + i in one word, so that a shift or a mask widens either.
template <typename T>
constexpr int64_t PanelIndex(int64_t column, int64_t depth) {
  const int64_t lane = column % kPanel;
  const int64_t slot = hwy::IsSame<T, hwy::bfloat16_t>() ? lane % kLanes * 2 + lane / kLanes : lane;
  return column / kPanel * depth * kPanel + slot;
}

template <typename T>
HWY_INLINE void LoadPanelRow(const T* from, Vector& low, Vector& high) {
  if constexpr (hwy::IsSame<T, hwy::bfloat16_t>()) {
    const hn::RebindToUnsigned<Floats> words;
    const auto pairs = hn::BitCast(words, hn::LoadU(hn::Repartition<T, Floats>(), from));
    low = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
    high = hn::BitCast(Floats(), hn::And(pairs, hn::Set(words, 0xffff0000)));
  } else {
    low = LoadFloats(from);
    high = LoadFloats(from + kLanes);
  }
}

// sums[rows, panels * kPanel] (+)= x[rows, depth] * w
template <typename T>
struct PanelProduct {
  const float* const* x = nullptr;
  int64_t x_offset = 0;  // Added to each row's pointer.
  int64_t rows = 0;
  int64_t depth = 0;
  const T* w = nullptr;
  int64_t panels = 0;
  int64_t panel_stride = 0;
  // Panels of the same shape, to be fetched into the cache meanwhile. Any address will do.
  const T* upcoming = nullptr;
  float* sums = nullptr;
  int64_t sums_stride = 0;
  bool accumulate = false;
};

// One register tile. At each depth, `upcoming` is fetched and advanced by `upcoming_step` bytes.
template <int kRows, int kPanels, typename T>
HWY_NOINLINE void MultiplyTile(const PanelProduct<T>& product, int64_t row, int64_t panel,
                               const char* upcoming, int64_t upcoming_step) {
  constexpr int kVectors = 2 * kPanels;
  const int64_t panel_stride = product.panel_stride;
  const T* w = product.w + panel * panel_stride;
  float* const out = product.sums + row * product.sums_stride + panel * kPanel;
  const float* x[kRows];
  Vector sums[kRows][kVectors];
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    x[r] = product.x[row + r] + product.x_offset;
    HWY_UNROLL(8) for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = product.accumulate ? LoadFloats(out + r * product.sums_stride + v * kLanes)
                                      : hn::Zero(Floats());
    }
  }

  // Not unrolled: GCC would then reorder the multiply-adds and spill sums.
  for (int64_t k = 0, depth = product.depth; k < depth;
       ++k, w += kPanel, upcoming += upcoming_step) {
    HWY_UNROLL(8) for (int p = 0; p < kPanels; ++p) {
      hwy::Prefetch(upcoming + p * panel_stride * sizeof(T));
      Vector low, high;
      LoadPanelRow(w + p * panel_stride, low, high);
      HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
        const Vector input = Splat(x[r][k]);
        sums[r][2 * p] = hn::MulAdd(input, low, sums[r][2 * p]);
        sums[r][2 * p + 1] = hn::MulAdd(input, high, sums[r][2 * p + 1]);
      }
    }
  }

  const int64_t sums_stride = product.sums_stride;
  HWY_UNROLL(8) for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(8) for (int v = 0; v < kVectors; ++v) {
      StoreFloats(sums[r][v], out + r * sums_stride + v * kLanes);
    }
  }
}

template <typename T>
HWY_INLINE void MultiplyPanels(const PanelProduct<T>& product) {
  constexpr int64_t kDepthBytes = kPanel * sizeof(T);
  const auto upcoming = [&](int64_t panel) {
    return reinterpret_cast<const char*>(product.upcoming + panel * product.panel_stride);
  };
  int64_t panel = 0;
  // With so few rows, one panel has too few chains to hide the latency of a multiply-add.
  if (product.rows <= 2) {
    const auto tile = product.rows == 1 ? MultiplyTile<1, 2, T> : MultiplyTile<2, 2, T>;
    for (; panel + 2 <= product.panels; panel += 2) {
      tile(product, 0, panel, upcoming(panel), kDepthBytes);
    }
  }
  if (panel == product.panels) return;

  static constexpr decltype(&MultiplyTile<1, 1, T>) kTiles[kTileRows] = {
      MultiplyTile<1, 1, T>, MultiplyTile<2, 1, T>, MultiplyTile<3, 1, T>,
      MultiplyTile<4, 1, T>, MultiplyTile<5, 1, T>, MultiplyTile<6, 1, T>};
  // Tiles are of even height, and each fetches its share of the upcoming panel.
  const int64_t tiles = CeilDiv(product.rows, kTileRows);
  const int64_t height = product.rows / tiles;
  const int64_t taller = product.rows % tiles;
  const int64_t step = CeilDiv(kDepthBytes, tiles);
  for (; panel < product.panels; ++panel) {
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = height + (tile < taller ? 1 : 0);
      kTiles[rows - 1](product, row, panel, upcoming(panel) + tile * step * product.depth, step);
      row += rows;
    }
  }
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_PANELS_INL_H_
