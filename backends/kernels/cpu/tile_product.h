#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_TILE_PRODUCT_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_TILE_PRODUCT_H_

#include <cstddef>
#include <cstdint>

namespace loraplex::cpu {

// One of AMX's tiles has this many rows, each of as many words of 32 bits.
inline constexpr int64_t kTileSide = 16;

// A TileProduct asks for sums[rows, panels * 32] = x[rows, depth] * w. Everything is made of words.
// A word of `x` or `w` holds consecutive inputs, either two bfloat16 or four bytes, and a word of
// `sums` is then a float or an int32. A panel of `w` is [depth, 32].
//
// Tiles are always whole. So `x` and `sums` must have room for `rows` rounded up to kTileSide. The
// extra rows of `x` may hold anything, and those of `sums` are written over.
struct TileProduct {
  // Whether words hold bytes, which are unsigned in `x` and signed in `w`.
  bool bytes = false;
  int64_t rows = 0;
  // This is a multiple of kTileSide.
  int64_t depth = 0;
  int64_t panels = 0;
  const void* x = nullptr;
  int64_t x_row_bytes = 0;
  const void* w = nullptr;
  int64_t panel_bytes = 0;
  void* sums = nullptr;
  int64_t sums_row_bytes = 0;
};

// A TileLoop computes a TileProduct. Any thread may call it.
using TileLoop = void (*)(const TileProduct&);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_TILE_PRODUCT_H_
