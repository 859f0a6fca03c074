// This file has the one TileLoop. It is written over a type `Tiles`, which has a static function
// for each of AMX's instructions and takes the numbers of tile registers as template arguments:
//
//   Configure(config)                 LDTILECFG
//   Release()                         TILERELEASE
//   Zero<tile>()                      TILEZERO
//   Load<tile>(from, row_bytes)       TILELOADD
//   Store<tile>(to, row_bytes)        TILESTORED
//   AddPairProducts<sums, x, w>()     TDPBF16PS
//   AddByteProducts<sums, x, w>()     TDPBUSD
//
// The server gives it the instructions, and tests give it a model of them.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_TILE_LOOP_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_TILE_LOOP_H_

#include <cstddef>
#include <cstdint>

#include "backends/kernels/cpu/tile_product.h"

namespace loraplex::cpu {

// A TileConfig is the operand of LDTILECFG. Palette 1 has eight tiles.
struct alignas(64) TileConfig {
  uint8_t palette = 0;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(TileConfig) == 64);

template <typename Tiles>
class TiledProduct {
 public:
  // This is the TileLoop. Each sum takes the same steps of depth in the same order wherever its row
  // lies, so its bits do not depend on the batch.
  static void Multiply(const TileProduct& product) {
    // LibTorch may have given this thread's tiles other shapes since the last product.
    Tiles::Configure(kWholeTiles);
    for (int64_t panel = 0; panel < product.panels; ++panel) {
      for (int64_t row = 0; row < product.rows; row += 2 * kTileSide) {
        product.rows - row > kTileSide ? MultiplyRows<true>(product, row, panel)
                                       : MultiplyRows<false>(product, row, panel);
      }
    }
    // Tiles in use add 8 KiB to each switch of threads, and keep a core out of its deep sleep.
    Tiles::Release();
  }

 private:
  static constexpr int64_t kWordBytes = 4;
  static constexpr int64_t kTileRowBytes = kTileSide * kWordBytes;
  static constexpr int64_t kPanelRowBytes = 2 * kTileRowBytes;
  static constexpr int64_t kFetchAheadBytes = 8192;

  // Two tiles of inputs and two of weights make four tiles of sums.
  static constexpr int kUpperLeft = 0, kUpperRight = 1, kLowerLeft = 2, kLowerRight = 3;
  static constexpr int kUpper = 4, kLower = 5, kLeft = 6, kRight = 7;

  static constexpr TileConfig kWholeTiles = [] {
    TileConfig config{.palette = 1};
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = kTileRowBytes;
      config.rows[tile] = kTileSide;
    }
    return config;
  }();

  template <int kSums, int kInputs, int kWeights>
  static void AddProducts(bool bytes) {
    bytes ? Tiles::template AddByteProducts<kSums, kInputs, kWeights>()
          : Tiles::template AddPairProducts<kSums, kInputs, kWeights>();
  }

  // Multiplies a panel by one tile's rows from `row` on, and with `kHasLower` by the next tile's.
  template <bool kHasLower>
  static void MultiplyRows(const TileProduct product, int64_t row, int64_t panel) {
    const auto* x = static_cast<const std::byte*>(product.x) + row * product.x_row_bytes;
    const auto* w = static_cast<const std::byte*>(product.w) + panel * product.panel_bytes;
    Tiles::template Zero<kUpperLeft>();
    Tiles::template Zero<kUpperRight>();
    if constexpr (kHasLower) {
      Tiles::template Zero<kLowerLeft>();
      Tiles::template Zero<kLowerRight>();
    }
    for (int64_t depth = 0; depth < product.depth; depth += kTileSide) {
      Tiles::template Load<kUpper>(x, product.x_row_bytes);
      Tiles::template Load<kLeft>(w, kPanelRowBytes);
      AddProducts<kUpperLeft, kUpper, kLeft>(product.bytes);
      Tiles::template Load<kRight>(w + kTileRowBytes, kPanelRowBytes);
      AddProducts<kUpperRight, kUpper, kRight>(product.bytes);
      if constexpr (kHasLower) {
        Tiles::template Load<kLower>(x + kTileSide * product.x_row_bytes, product.x_row_bytes);
        AddProducts<kLowerLeft, kLower, kLeft>(product.bytes);
        AddProducts<kLowerRight, kLower, kRight>(product.bytes);
      }
      // Later rows find the panel in the cache.
      for (int64_t line = 0; row == 0 && line < kTileSide * kPanelRowBytes; line += 64) {
        __builtin_prefetch(w + kFetchAheadBytes + line, /*rw=*/0, /*locality=*/2);
      }
      x += kTileRowBytes;
      w += kTileSide * kPanelRowBytes;
    }
    const int64_t stride = product.sums_row_bytes;
    auto* sums = static_cast<std::byte*>(product.sums) + row * stride + panel * kPanelRowBytes;
    Tiles::template Store<kUpperLeft>(sums, stride);
    Tiles::template Store<kUpperRight>(sums + kTileRowBytes, stride);
    if constexpr (kHasLower) {
      sums += kTileSide * stride;
      Tiles::template Store<kLowerLeft>(sums, stride);
      Tiles::template Store<kLowerRight>(sums + kTileRowBytes, stride);
    }
  }
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_TILE_LOOP_H_
