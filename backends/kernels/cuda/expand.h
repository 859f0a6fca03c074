// t B^T on tensor cores. It is a TF32 product in every dtype: TF32 holds a 16-bit B exactly, and
// has the range that the float32 `t` needs.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {

// A warp takes 8 rows at a time, by this many tiles of 16 outputs.
inline constexpr int kExpandRows = 8;
inline constexpr int kExpandTiles = 4;
inline constexpr int kExpandOutputs = 16 * kExpandTiles;

// Up to four ranks of a row's t from `first` on, summed over Shrink's splits.
LORAPLEX_DEVICE void ReadShrunk(const WindowRow& row, int splits, int first, int count,
                                float (&sums)[4]) {
  constexpr int kBatch = 4;
  LORAPLEX_ROLLED
  for (int split = 0; split < splits; split += kBatch) {
    Pack packs[kBatch];
    FetchEach(row.t + (split * row.room + first), row.room, splits - split, count, packs);
    LORAPLEX_UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) sums[i % 4] += FloatOf(packs[i / 4].word[i % 4]);
  }
}

// Four ranks of B as tensor cores take them.
template <typename T>
LORAPLEX_DEVICE Pack AsFloats(const Words<sizeof(T)>& words) {
  Pack out;
  LORAPLEX_UNROLL
  for (int i = 0; i < 4; ++i) out.word[i] = BitsOf(Widen<T>(words, i));
  return out;
}

// For up to kExpandRows rows of one run, a warp writes the change to outputs [first, first +
// kExpandOutputs) of a part that has `outputs`. Rows of `deltas` are `stride` floats apart.
template <typename T>
LORAPLEX_DEVICE void ExpandRows(const WindowRow* rows, int count, int splits, int first,
                                int outputs, float* deltas, int stride) {
  constexpr bool kFloat32 = std::is_same_v<T, float>;
  const int places = Pieces(outputs - first - Quad(), 8);
  float sums[kExpandTiles][4] = {};
  ForEachRecord(rows[0], [&](const LoraRecord& record, int before) {
    const T* const b = static_cast<const T*>(record.b) + int64_t{first + Quad()} * record.rank;
    LORAPLEX_ROLLED
    for (int step = 0; step < record.rank; step += kRankStep) {
      const int rank = step + 4 * InQuad(), left = record.rank - rank;
      Words<sizeof(T)> of_b[2 * kExpandTiles];
      FetchEach(b + rank, 8 * record.rank, places, left, of_b);
      float t[4] = {};
      ReadShrunk(rows[Min(Quad(), count - 1)], splits, before + rank, left, t);
      Pack of_t;
      LORAPLEX_UNROLL
      for (int i = 0; i < 4; ++i) of_t.word[i] = kFloat32 ? BitsOf(t[i]) : RoundToTf32(t[i]);
      LORAPLEX_UNROLL
      for (int tile = 0; tile < kExpandTiles; ++tile) {
        MultiplyPacks<std::conditional_t<kFloat32, float, Tf32>>(
            sums[tile], AsFloats<T>(of_b[2 * tile]), AsFloats<T>(of_b[2 * tile + 1]), of_t);
      }
    }
  });
  LORAPLEX_UNROLL
  for (int second = 0; second < 2; ++second) {
    const int row = 2 * InQuad() + second;
    if (row >= count) continue;
    LORAPLEX_UNROLL
    for (int i = 0; i < 2 * kExpandTiles; ++i) {
      deltas[row * stride + 8 * i + Quad()] = sums[i / 2][i % 2 * 2 + second];
    }
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_
