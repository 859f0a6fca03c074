// What SortPairs leaves in Pairs::sorted: tiles, and then the rows in order of expert, with the
// rows of experts that are not held at the end.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_SORTED_PAIRS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_SORTED_PAIRS_H_

#include <cstdint>

#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/tuning.h"
#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

inline constexpr int kShortTile = 16;
inline constexpr int kTallTile = 64;

// Places in the order that share an expert. Tiles that a step does not need are empty.
struct alignas(16) RowTile {
  int32_t expert;
  int32_t first;
  int32_t count;
};

constexpr int PairTileRows(int rows, int experts) {
  return rows / experts >= tuning::kPairsForTallTiles ? kTallTile : kShortTile;
}

constexpr int MostPairTiles(int rows, int experts) {
  return Min(rows, rows / PairTileRows(rows, experts) + experts);
}

LORAPLEX_DEVICE RowTile* PairTiles(const Pairs& pairs) {
  return static_cast<RowTile*>(pairs.sorted);
}

LORAPLEX_DEVICE int32_t* PairOrder(const Pairs& pairs, int rows, int experts) {
  return reinterpret_cast<int32_t*>(PairTiles(pairs) + MostPairTiles(rows, experts));
}

// These three serve dense operations too.

LORAPLEX_DEVICE int RowAt(const Pairs& pairs, int rows, int experts, int place) {
  return pairs.experts != nullptr ? PairOrder(pairs, rows, experts)[place] : place;
}

// The row's expert among those held, or -1.
LORAPLEX_DEVICE int HeldExpert(const Pairs& pairs, int experts, int row) {
  if (pairs.experts == nullptr) return 0;
  const int expert = pairs.experts[row] - pairs.first_expert;
  return expert >= 0 && expert < experts ? expert : -1;
}

LORAPLEX_DEVICE int InputRow(const Pairs& pairs, int row) {
  return pairs.input_by_token ? row / pairs.slots : row;
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_SORTED_PAIRS_H_
