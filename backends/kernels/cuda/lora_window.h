// What the kernels of LoRA share: how rows form runs, and what lies in Lora::scratch.
//
// A row's place is its index, but pairs have their places in the sorted order. A window is 32
// consecutive places, and a run is consecutive places of a window that have the same records. A
// chain of records is taken in steps, each of up to 16 ranks of one record.
//
// A window has a fixed number of blocks, which find its runs and share out their work. So one grid
// suits any adapters, of any ranks.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_LORA_WINDOW_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_LORA_WINDOW_H_

#include <cstddef>
#include <cstdint>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/sorted_pairs.h"
#include "backends/kernels/cuda/tuning.h"

namespace loraplex::cuda {

inline constexpr int kWindow = kWarp;
// Longer runs are cut to this many rows: one tensor-core tile, or a window with Lora::long_runs.
inline constexpr int kShortRun = 8;

// The records of a row of the output, one for each part, or null.
LORAPLEX_DEVICE const LoraRecord* FindRecords(const LinearArgs& args, int row) {
  const WeightShape& shape = args.weight.shape;
  const Lora& lora = args.lora;
  const int expert = HeldExpert(args.pairs, shape.experts, row);
  const int adapter = lora.indices != nullptr ? lora.indices[row / args.pairs.slots] : 0;
  if (adapter < 0 || expert < 0 || lora.table[adapter] == nullptr) return nullptr;
  return lora.table[adapter] + expert * shape.parts;
}

// What a lane knows of the window's place with its number.
struct WindowPlace {
  // The whole warp calls this.
  template <int kRunRows>
  LORAPLEX_DEVICE static WindowPlace Find(const LinearArgs& args, int window) {
    WindowPlace own;
    if (const int place = window * kWindow + Lane(); place < args.rows) {
      own.row = RowAt(args.pairs, args.rows, args.weight.shape.experts, place);
      own.records = FindRecords(args, own.row);
    }
    const uint32_t changes = Ballot(own.records != Shuffle(own.records, Max(0, Lane() - 1))) | 1;
    const bool starts = LeadingZeros(changes << (kWarp - 1 - Lane())) % kRunRows == 0;
    const uint32_t later = Ballot(starts) >> Lane() >> 1;
    if (starts && own.records != nullptr) {
      own.run_rows = later != 0 ? CountBits(later ^ (later - 1)) : kWindow - Lane();
    }
    return own;
  }

  // -1 past the last.
  int row = -1;
  const LoraRecord* records = nullptr;
  // The length of the run that starts here, if one with records does.
  int run_rows = 0;
};

// The lane that has item number `item`, given the ScanLanes of how many each lane has.
LORAPLEX_DEVICE int OwnerOf(int item, int through) { return CountBits(Ballot(through <= item)); }

// The bits of a row's effects: whether Expand writes a change for it, and whether any of its
// records has a gain or an offset.
inline constexpr uint8_t kAddsChange = 1;
inline constexpr uint8_t kAdjusts = 2;

struct ChainSummary {
  LORAPLEX_DEVICE explicit ChainSummary(const LoraRecord* record) {
    LORAPLEX_ROLLED
    for (; record != nullptr; record = record->next) {
      steps += Pieces(record->rank, kRankStep);
      if (record->rank > 0) effects |= kAddsChange;
      if (record->gain != nullptr || record->offset != nullptr) effects |= kAdjusts;
    }
  }

  int steps = 0;
  uint8_t effects = 0;
};

// A step of a chain.
struct RankStep {
  // The chain must have that many steps.
  LORAPLEX_DEVICE RankStep(const LoraRecord* chain, int step) : record(chain) {
    LORAPLEX_ROLLED
    for (; step >= Pieces(record->rank, kRankStep); record = record->next) {
      step -= Pieces(record->rank, kRankStep);
    }
    first = step * kRankStep;
    count = Min(record->rank - first, kRankStep);
    scale = record->strength * record->scale;
  }

  const LoraRecord* record;
  // Its ranks in the record.
  int first;
  int count;
  float scale;
};

// The arrays in Lora::scratch.
struct LoraScratch {
  explicit LoraScratch(const LinearArgs& args)
      : rows(args.rows),
        parts(args.weight.shape.parts),
        most_steps(Max(1, Pieces(args.lora.max_rank, kRankStep))),
        change{.stride = RoundUp(args.weight.shape.outputs(), kOctet), .type = args.out.type} {
    const int groups = Pieces(rows, kWindow) * parts;
    const int wanted = Multiprocessors() * (args.lora.long_runs ? tuning::kLongShrinkBlocks
                                                                : tuning::kShortShrinkBlocks);
    shrink_blocks =
        Min(Min(wanted, kCounters) / Max(1, groups), rows * tuning::kMostShrinkBlocksForRow);
    shrink_blocks = Max(1, shrink_blocks);
    const auto take = [&]<typename T>(T*& array, int64_t size) {
      if (args.lora.scratch != nullptr) {
        array = reinterpret_cast<T*>(static_cast<std::byte*>(args.lora.scratch) + bytes);
      }
      bytes += RoundUp(size, sizeof(Pack));
    };
    constexpr int64_t kStepBytes = kRankStep * sizeof(float);
    take(change.data, rows * change.stride * ElementBytes(change.type));
    take(effects, int64_t{parts} * rows);
    take(partials, shrink_blocks > 1 ? kStepBytes * kWindow * groups * shrink_blocks : 0);
    take(shrunk, kStepBytes * most_steps * parts * rows);
  }

  // The 16 values of strength * scale * x A^T for a step, which are zero past its ranks. Those of
  // the next place follow.
  LORAPLEX_DEVICE float* Shrunk(int step, int part, int place) const {
    Expect(step < most_steps, "a chain passes max_rank");
    return shrunk + (int64_t{step * parts + part} * rows + place) * kRankStep;
  }

  LORAPLEX_DEVICE uint8_t& Effects(int part, int row) const { return effects[part * rows + row]; }

  int rows;
  int parts;
  int most_steps;
  // For each window and part.
  int shrink_blocks;
  // What the adapters add to the product, in rows with kAddsChange.
  Rows change;
  uint8_t* effects = nullptr;
  // Room for one run's step for each of Shrink's blocks.
  float* partials = nullptr;
  float* shrunk = nullptr;
  int64_t bytes = 0;
};

struct LoraArgs {
  LinearArgs linear;
  LoraScratch scratch;
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_LORA_WINDOW_H_
