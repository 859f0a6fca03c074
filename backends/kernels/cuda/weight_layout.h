// The parts of a DeviceWeight's layout that WeightPacker and the kernels must agree on.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_WEIGHT_LAYOUT_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_WEIGHT_LAYOUT_H_

#include <cstdint>

#include "backends/kernels/cuda/weight.h"

namespace loraplex::cuda {

// A weight-only row is decoded in chunks of this many places, each within one group.
inline constexpr int kChunkShift = 5;
inline constexpr int kChunk = 1 << kChunkShift;

// Weight-only int8 codes and zero points are stored without sign, with this added.
inline constexpr int kInt8Bias = 128;

// Where a word of 4-bit codes has the i-th of its eight. One mask then picks two neighbours.
constexpr int NibbleShift(int i) { return i / 2 * 4 + i % 2 * 16; }

constexpr bool IsWeightOnly(Coding coding) {
  return coding != Coding::kPlain && coding != Coding::kInt8Inputs;
}

constexpr int CodeBits(const DeviceWeight& weight) {
  if (weight.coding == Coding::kPlain) return 8 * ElementBytes(weight.type);
  return weight.coding <= Coding::kUInt4 ? 4 : 8;
}

constexpr int64_t RowBytes(const DeviceWeight& weight) {
  return int64_t{weight.depth} * CodeBits(weight) / 8;
}

constexpr int GroupsInRow(const DeviceWeight& weight) {
  return ((weight.depth - 1) >> weight.group_shift) + 1;
}

// How many tiles of `width` outputs lie before a part. No tile spans two parts.
constexpr int TilesBefore(const WeightShape& shape, int part, int width) {
  int tiles = 0;
  for (int i = 0; i < kMaxParts; ++i) {
    if (i < part) tiles += (shape.part_outputs[i] + width - 1) / width;
  }
  return tiles;
}

struct OutputTile {
  int part;
  int first;  // Within the part.
};

constexpr OutputTile FindTile(const WeightShape& shape, int tile, int width) {
  int part = 0;
  for (int i = 1; i < kMaxParts; ++i) {
    if (i < shape.parts && tile >= TilesBefore(shape, i, width)) part = i;
  }
  return {part, (tile - TilesBefore(shape, part, width)) * width};
}

// The index in DeviceWeight::groups of the first group of a part's output.
constexpr int64_t FirstGroupTile(const DeviceWeight& weight, int64_t expert, int part, int output) {
  const WeightShape& shape = weight.shape;
  return (expert * TilesBefore(shape, shape.parts, GroupTile::kOutputs) +
          TilesBefore(shape, part, GroupTile::kOutputs) + output / GroupTile::kOutputs) *
         GroupsInRow(weight);
}

// Returns the groups of a part's output. `Tile` is the kind that the weight's coding has.
template <typename Tile = GroupTile>
constexpr const Tile* GroupsOf(const DeviceWeight& weight, int64_t expert, int part, int output) {
  return static_cast<const Tile*>(weight.groups) + FirstGroupTile(weight, expert, part, output);
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_WEIGHT_LAYOUT_H_
