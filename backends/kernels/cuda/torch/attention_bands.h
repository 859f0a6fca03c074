// Cuts a prompt chunk into bands: runs of rows whose attention is made of a few fixed shapes.
//
// With a unit of U rows, a band's queries take one causal square of 2U positions that starts at a
// multiple of U, and then all keys before that square, with no mask. The square's other queries,
// and its keys beyond the chunk, are padding.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_ATTENTION_BANDS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_ATTENTION_BANDS_H_

#include <algorithm>
#include <cstdint>
#include <vector>

namespace loraplex {

struct AttentionBand {
  // The position of its first row.
  int32_t position = 0;
  // It has at most U rows, unless its square starts at 0.
  int32_t rows = 0;
  // The square's first position, which is at most U before the band's.
  int32_t square = 0;
};

// Returns consecutive bands from the chunk's first row on. They leave out the last rows, or all, if
// more than half of the work for those would be padding. So a chunk of up to U / 2 rows has none.
inline std::vector<AttentionBand> CutIntoBands(int32_t position, int32_t rows, int32_t unit) {
  std::vector<AttentionBand> bands;
  for (const int32_t end = position + rows; position < end; position += bands.back().rows) {
    const int32_t square = std::max(position - 1, 0) / unit * unit;
    const int32_t taken = std::min(end - position, square == 0 ? 2 * unit - position : unit);
    // Both count pairs of a query and a key.
    const int64_t needed = int64_t{taken} * (position + taken / 2);
    const int64_t computed = int64_t{unit} * (square + int64_t{2} * unit);
    if (2 * needed < computed) break;
    bands.push_back({position, taken, square});
  }
  return bands;
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_ATTENTION_BANDS_H_
