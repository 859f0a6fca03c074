#include "backends/kernels/cpu/tile_model.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "backends/kernels/cpu/tile_loop.h"
#include "hwy/base.h"

namespace loraplex::cpu {
namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Tile {
  int rows = 0;
  int row_bytes = 0;
  uint32_t words[kMaxRows][kMaxRowBytes / 4] = {};
};

thread_local std::array<Tile, kTiles> tiles;

// An instruction faults on a tile that has no shape, or whose rows are not whole words.
Tile& Usable(int number) {
  Tile& tile = tiles.at(number);
  HWY_ASSERT(tile.rows > 0 && tile.row_bytes % 4 == 0);
  return tile;
}

// TDPBF16PS takes subnormals for zero, and gives zero for them.
float Flushed(float value) {
  return std::abs(value) < std::numeric_limits<float>::min() ? std::copysign(0.0f, value) : value;
}

float HalfOf(uint32_t word, int half) {
  return Flushed(std::bit_cast<float>(word >> (16 * half) << 16));
}

// The first and the second halves of the pairs are summed apart, and only then added to `sum`.
uint32_t AddPairs(uint32_t sum, const uint32_t* x, const Tile& w, int column) {
  float halves[2] = {};
  for (int k = 0; k < w.rows; ++k) {
    for (int half = 0; half < 2; ++half) {
      halves[half] =
          Flushed(std::fma(HalfOf(x[k], half), HalfOf(w.words[k][column], half), halves[half]));
    }
  }
  const float both = Flushed(halves[0] + halves[1]);
  return std::bit_cast<uint32_t>(Flushed(Flushed(std::bit_cast<float>(sum)) + both));
}

uint32_t AddBytes(uint32_t sum, const uint32_t* x, const Tile& w, int column) {
  for (int k = 0; k < w.rows; ++k) {
    for (int bit = 0; bit < 32; bit += 8) {
      sum += static_cast<uint8_t>(x[k] >> bit) * static_cast<int8_t>(w.words[k][column] >> bit);
    }
  }
  return sum;
}

void AddProducts(int sums_tile, int x_tile, int w_tile, decltype(AddPairs) add) {
  HWY_ASSERT(sums_tile != x_tile && sums_tile != w_tile && x_tile != w_tile);
  Tile& sums = Usable(sums_tile);
  const Tile &x = Usable(x_tile), &w = Usable(w_tile);
  HWY_ASSERT(sums.rows == x.rows && sums.row_bytes == w.row_bytes && x.row_bytes / 4 == w.rows);
  for (int row = 0; row < sums.rows; ++row) {
    for (int column = 0; column < sums.row_bytes / 4; ++column) {
      sums.words[row][column] = add(sums.words[row][column], x.words[row], w, column);
    }
  }
}

struct ModelTiles {
  // This reads the operand by the manual's offsets, so that it checks TileConfig's layout too.
  static void Configure(const TileConfig& config) {
    auto bytes = std::bit_cast<std::array<uint8_t, 64>>(config);
    const auto take = [&](int offset) -> int { return std::exchange(bytes[offset], 0); };
    const int palette = take(0);
    HWY_ASSERT(palette == 1);
    for (int number = 0; number < kTiles; ++number) {
      const int rows = take(48 + number);
      const int row_bytes = take(16 + 2 * number) + 256 * take(17 + 2 * number);
      HWY_ASSERT(rows <= kMaxRows && row_bytes <= kMaxRowBytes && (rows == 0) == (row_bytes == 0));
      tiles[number] = {rows, row_bytes};
    }
    for (const uint8_t reserved : bytes) HWY_ASSERT(reserved == 0);
  }
  static void Release() { tiles = {}; }
  template <int kTile>
  static void Zero() {
    std::memset(Usable(kTile).words, 0, sizeof(Tile::words));
  }
  template <int kTile>
  static void Load(const std::byte* from, int64_t row_bytes) {
    Tile& tile = Usable(kTile);
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.words[row], from + row * row_bytes, tile.row_bytes);
    }
  }
  template <int kTile>
  static void Store(std::byte* to, int64_t row_bytes) {
    const Tile& tile = Usable(kTile);
    for (int row = 0; row < tile.rows; ++row) {
      std::memcpy(to + row * row_bytes, tile.words[row], tile.row_bytes);
    }
  }
  template <int kSums, int kInputs, int kWeights>
  static void AddPairProducts() {
    AddProducts(kSums, kInputs, kWeights, AddPairs);
  }
  template <int kSums, int kInputs, int kWeights>
  static void AddByteProducts() {
    AddProducts(kSums, kInputs, kWeights, AddBytes);
  }
};

}  // namespace

void MultiplyOnTileModel(const TileProduct& product) {
  TiledProduct<ModelTiles>::Multiply(product);
}

}  // namespace loraplex::cpu
