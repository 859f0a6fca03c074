// What Shrink and Finish share: a block takes a window of rows, and finds in it the runs that have
// one record. Pairs are taken in their sorted order.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_LORA_WINDOW_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_LORA_WINDOW_H_

#include <cstdint>

#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/sorted_pairs.h"
#include "backends/kernels/cuda/tuning.h"
#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

// The rows of one tensor-core tile, and its ranks.
inline constexpr int kMaxWindow = 16;
inline constexpr int kRankStep = 16;

// The most rows that leave `wanted` blocks, if each window has `blocks_per_window`.
constexpr int WindowRows(const LinearArgs& args, int least, int blocks_per_window, int wanted) {
  int rows = kMaxWindow;
  if (args.lora.table != nullptr && args.lora.long_runs) return rows;
  while (rows > least && int64_t{Pieces(args.rows, rows)} * blocks_per_window < wanted) rows /= 2;
  return rows;
}

struct ShrinkPlan {
  int window;
  int splits;
  // Each token's ranks, where there are no offsets.
  int room;
};

constexpr ShrinkPlan PlanShrink(const LinearArgs& args) {
  const WeightShape& shape = args.weight.shape;
  const int window = WindowRows(args, tuning::kLeastShrinkRows, shape.parts, tuning::kShrinkBlocks);
  const int blocks = Max(1, Pieces(args.rows, window) * shape.parts);
  const int wanted =
      Max(Pieces(tuning::kShrinkBlocks, blocks), Pieces(shape.inputs, tuning::kMostShrinkInputs));
  const int most = Min(tuning::kMostShrinkSplits, Pieces(shape.inputs, tuning::kLeastShrinkInputs));
  const int tokens = Max(1, args.rows / args.pairs.slots);
  return {window, Min(wanted, most), static_cast<int>(args.lora.total_ranks / tokens)};
}

// A row of the output, for one part.
struct WindowRow {
  int32_t row;
  int32_t expert;
  // The first of its chain, or null.
  const LoraRecord* source;
  // A copy, or an empty record.
  LoraRecord record;
  // [splits, room]. The ranks of a chain lie side by side.
  float* t;
  int32_t room;
};

LORAPLEX_DEVICE WindowRow FindRow(const LinearArgs& args, const ShrinkPlan& plan, int place,
                                  int part) {
  const WeightShape& shape = args.weight.shape;
  const Lora& lora = args.lora;
  WindowRow found = {};
  found.row = lora.table != nullptr ? RowAt(args.pairs, args.rows, shape.experts, place) : place;
  found.expert = HeldExpert(args.pairs, shape.experts, found.row);
  if (lora.table == nullptr) return found;

  const int slots = args.pairs.slots, token = found.row / slots;
  const int adapter = lora.indices != nullptr ? lora.indices[token] : 0;
  int64_t offset = 0;
  if (lora.rank_offsets != nullptr) {
    offset = lora.rank_offsets[token];
    found.room = lora.rank_offsets[token + 1] - lora.rank_offsets[token];
  } else {
    found.room = plan.room;
    offset = int64_t{token} * found.room;
  }
  Expect(offset + found.room <= lora.total_ranks, "the ranks pass total_ranks");
  found.t = lora.t + ((offset * slots + int64_t{found.row % slots} * found.room) * shape.parts +
                      int64_t{part} * found.room) *
                         plan.splits;
  if (adapter < 0 || found.expert < 0 || lora.table[adapter] == nullptr) return found;
  found.source = lora.table[adapter] + (found.expert * shape.parts + part);
  found.record = *found.source;
  return found;
}

// Whether the row's chain has any A and B.
LORAPLEX_DEVICE bool HasMatrices(const WindowRow& row) {
  return row.record.rank > 0 || row.record.next != nullptr;
}

// Calls visit(first, count) in the whole warp for each run of `rows` that HasMatrices.
template <typename Visit>
LORAPLEX_DEVICE void ForEachRun(const WindowRow* rows, int count, const Visit& visit) {
  const int lane = Lane();
  // A bit for the last row of each run.
  uint32_t ends =
      Ballot(lane < count && (lane + 1 == count || rows[lane].source != rows[lane + 1].source));
  for (int first = 0; ends != 0; ends &= ends - 1) {
    const int end = CountBits(ends ^ (ends - 1));
    if (HasMatrices(rows[first])) visit(first, end - first);
    first = end;
  }
}

// Calls visit(record, the ranks before it) for each record of a row's chain.
template <typename Visit>
LORAPLEX_DEVICE void ForEachRecord(const WindowRow& row, const Visit& visit) {
  int before = 0;
  for (const LoraRecord* next = &row.record; next != nullptr;) {
    const LoraRecord record = *next;
    Expect(before + record.rank <= row.room, "a row has no room for its ranks");
    visit(record, before);
    before += record.rank;
    next = record.next;
  }
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_LORA_WINDOW_H_
