// LoRA's expand computes t B^T on tensor cores. It is a TF32 product in every dtype: TF32 holds a
// 16-bit B exactly, and has the range that the float32 `t` needs.
//
// A warp takes a window of rows by 64 outputs. B's rows go to the tensor cores in such an order
// that member t of quad g ends up with the g-th octet of rows t and t + 4, ready for the epilogue.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_

#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {

inline constexpr int kExpandRows = 8;
inline constexpr int kExpandOutputs = 8 * kOctet;

// Which of the window's rows is a lane's first or second.
LORAPLEX_DEVICE int OwnRow(int which) { return InQuad() + 4 * which; }

// An ExpandTile is a warp's share of an operation: the same outputs of one part, or of two.
struct ExpandTile {
  int place;
  int rows;
  int part;
  // The lane's octet starts at output `first` of the part, which has `outputs` from there on.
  int first;
  int outputs;
};

// The lane's four ranks of a step's t, summed over Shrink's splits, as tensor cores take them.
template <typename T, int kSlices>
LORAPLEX_DEVICE void ReadShrunk(const ShrinkPlan& plan, const ExpandTile& tile, int index,
                                Pack (&t)[kSlices]) {
  constexpr int kBatch = 4 / kSlices;
  // A quad holds the row that makes OwnRow true.
  const int row = Min(Quad() / 2 + Quad() % 2 * 4, tile.rows - 1);
  const float* from = plan.t + (int64_t{index + row} * kRankStep + 4 * InQuad());
  const int64_t stride = plan.size * kRankStep, slice_stride = int64_t{plan.rows} * kRankStep;
  float sums[kSlices][4] = {};
  const auto add = [&](auto batch) {
    Pack packs[batch][kSlices];
    LORAPLEX_UNROLL
    for (int i = 0; i < batch; ++i, from += stride) {
      LORAPLEX_UNROLL
      for (int slice = 0; slice < kSlices; ++slice)
        packs[i][slice] = Load<Pack>(from + slice * slice_stride);
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 4 * kSlices * batch; ++i) {
      sums[i / 4 % kSlices][i % 4] += FloatOf(packs[i / 4 / kSlices][i / 4 % kSlices].word[i % 4]);
    }
  };
  int left = plan.splits;
  LORAPLEX_ROLLED
  for (; left >= kBatch; left -= kBatch) add(std::integral_constant<int, kBatch>());
  LORAPLEX_ROLLED
  for (; left > 0; --left) add(std::integral_constant<int, 1>());
  LORAPLEX_UNROLL
  for (int i = 0; i < 4 * kSlices; ++i) {
    const float sum = sums[i / 4][i % 4];
    t[i / 4].word[i % 4] = std::is_same_v<T, float> ? BitsOf(sum) : RoundToTf32(sum);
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

// The lane's four ranks of its octet's rows of B. `kWhole` promises that the octet is all there.
template <typename T, bool kWhole>
LORAPLEX_DEVICE void FetchB(const ExpandTile& tile, const RankStep& step,
                            Words<sizeof(T)> (&of_b)[kOctet]) {
  const int own = 4 * InQuad(), left = static_cast<int>(step.count) - own;
  const T* const b = static_cast<const T*>(step.b) + int64_t{tile.first} * step.rank;
  if (kWhole && step.rank % 4 == 0) {
    // Ranks past the last meet zeros in t, so any of the row's will do.
    const T* const first = left > 0 ? b + own : b;
    LORAPLEX_UNROLL
    for (int i = 0; i < kOctet; ++i) of_b[i] = Load<Words<sizeof(T)>>(first + i * step.rank);
  } else {
    LORAPLEX_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      of_b[i] = FetchWords<sizeof(T)>(b + own + i * step.rank, i < tile.outputs ? left : 0);
    }
  }
}

// y += t B^T for the rows that have their bit in `kept`. The others' sums may be NaN.
template <typename T>
LORAPLEX_DEVICE void AddProduct(const Words<sizeof(T)> (&of_b)[kOctet], const Pack& t,
                                uint32_t kept, Octet (&y)[2]) {
  using Operand = std::conditional_t<std::is_same_v<T, float>, float, Tf32>;
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; i += 2) {
    float sums[4] = {};
    MultiplyPacks<Operand>(sums, AsFloats<T>(of_b[i]), AsFloats<T>(of_b[i + 1]), t);
    LORAPLEX_UNROLL
    for (int j = 0; j < 4; ++j) {
      if ((kept >> OwnRow(j % 2) & 1) != 0) y[j % 2].at[i + j / 2] += sums[j];
    }
  }
}

// Adds t B^T to the lane's octets. Returns a bit for each row that has a gain or an offset.
template <typename T, bool kWhole, int kSlices>
LORAPLEX_DEVICE uint32_t Expand(const ShrinkPlan& plan, const ExpandTile& tile,
                                Octet (&y)[kSlices][2]) {
  // Lane i looks after row i.
  bool goes_on[kSlices], adjusts = false;
  LORAPLEX_UNROLL
  for (bool& one : goes_on) one = Lane() < tile.rows;
  LORAPLEX_ROLLED
  for (int index = plan.Index(0, tile.part, tile.place);; index += plan.step_stride) {
    RankStep own[kSlices];
    LORAPLEX_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      own[slice] = plan.steps[index + slice * plan.rows + Min(Lane(), tile.rows - 1)];
    }
    Pack t[kSlices];
    ReadShrunk<T>(plan, tile, index, t);
    uint32_t with_b[kSlices];
    bool has_matrix = false, ends_run = false, more = false;
    LORAPLEX_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const void* const b = goes_on[slice] ? own[slice].b : nullptr;
      with_b[slice] = Ballot(b != nullptr);
      has_matrix |= b != nullptr;
      ends_run |= EndsRun(b);
      adjusts |= goes_on[slice] && own[slice].adjusts != 0;
      more |= goes_on[slice] &= own[slice].more != 0;
    }

    ForEachRun(has_matrix, ends_run, [&](int start, int count) {
      Words<sizeof(T)> of_b[kSlices][kOctet];
      uint32_t kept[kSlices];
      LORAPLEX_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        kept[slice] = with_b[slice] & ((1u << count) - 1) << start;
        if (kSlices > 1 && kept[slice] == 0) continue;
        FetchB<T, kWhole>(tile, RankStep(plan.steps[index + slice * plan.rows + start]),
                          of_b[slice]);
      }
      LORAPLEX_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        if (kSlices == 1 || kept[slice] != 0)
          AddProduct<T>(of_b[slice], t[slice], kept[slice], y[slice]);
      }
    });
    if (Ballot(more) == 0) return Ballot(adjusts);
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_EXPAND_H_
