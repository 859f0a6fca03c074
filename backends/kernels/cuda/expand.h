// t B^T on tensor cores. It is a TF32 product in every dtype: TF32 holds a 16-bit B exactly, and
// has the range that the float32 `t` needs.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {

// The outputs of one warp, in tiles of 8.
inline constexpr int kExpandTiles = 8;
inline constexpr int kExpandOutputs = 8 * kExpandTiles;

// Four ranks of a row's t, summed over Shrink's splits.
LORAPLEX_DEVICE void ReadShrunk(const WindowRow& row, int splits, int first, int count,
                                float (&sums)[4]) {
  constexpr int kBatch = 4;
  for (int split = 0; split < splits; split += kBatch) {
    Pack packs[kBatch];
    LORAPLEX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      packs[i] =
          FetchWords<4>(row.t + ((split + i) * row.room + first), split + i < splits ? count : 0);
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) sums[i % 4] += FloatOf(packs[i / 4].word[i % 4]);
  }
}

// For a run of `count` rows, one warp writes the change to outputs [first, first + kExpandOutputs)
// of a part that has `outputs`. Rows of `deltas` are `stride` floats apart.
template <typename T>
LORAPLEX_DEVICE void ExpandRun(const WindowRow* rows, int count, int splits, int first, int outputs,
                               float* deltas, int stride) {
  float sums[kExpandTiles][4] = {};
  ForEachRecord(rows[0], [&](const LoraRecord& record, int before) {
    const T* const b = static_cast<const T*>(record.b) + int64_t{first + Quad()} * record.rank;
    for (int step = 0; step < record.rank; step += kRankStep) {
      const int rank = step + 4 * InQuad(), left = record.rank - rank;
      Words<sizeof(T)> of_b[kExpandTiles];
      LORAPLEX_UNROLL
      for (int tile = 0; tile < kExpandTiles; ++tile) {
        of_b[tile] = FetchWords<sizeof(T)>(b + (8 * tile * record.rank + rank),
                                           first + Quad() + 8 * tile < outputs ? left : 0);
      }
      Pack of_t[2];
      LORAPLEX_UNROLL
      for (int half = 0; half < 2; ++half) {
        float t[4] = {};
        const int row = Quad() + 8 * half;
        if (row < count) ReadShrunk(rows[row], splits, before + rank, left, t);
        LORAPLEX_UNROLL
        for (int i = 0; i < 4; ++i) {
          of_t[half].word[i] = std::is_same_v<T, float> ? BitsOf(t[i]) : RoundToTf32(t[i]);
        }
      }
      LORAPLEX_UNROLL
      for (int tile = 0; tile < kExpandTiles; ++tile) {
        if constexpr (std::is_same_v<T, float>) {
          MultiplyPacks<float>(sums[tile], of_t[0], of_t[1], of_b[tile]);
        } else {
          LORAPLEX_UNROLL
          for (int i = 0; i < 4; i += 2) {
            Mma<float>(
                sums[tile],
                {{of_t[0].word[i], of_t[1].word[i], of_t[0].word[i + 1], of_t[1].word[i + 1]}},
                {{BitsOf(Widen<T>(of_b[tile], i)), BitsOf(Widen<T>(of_b[tile], i + 1))}});
          }
        }
      }
    }
  });
  LORAPLEX_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = Quad() + 8 * half;
    if (row >= count) continue;
    LORAPLEX_UNROLL
    for (int tile = 0; tile < kExpandTiles; ++tile) {
      Store(deltas + (row * stride + 8 * tile + 2 * InQuad()),
            Words<2>{{BitsOf(sums[tile][2 * half]), BitsOf(sums[tile][2 * half + 1])}});
    }
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_
