#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/sorted_pairs.h"

namespace loraplex::cuda {
namespace {

// A counting sort with a block for each held expert, and a last one for all the others. Every block
// counts all pairs for itself, so none waits for another.
struct SortKernel : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kWarp;
  // Loads in flight for each lane.
  static constexpr int kBatch = 8;

  struct Args {
    Pairs pairs;
    int rows;
    int experts;
  };

  struct Shared {
    uint32_t counts[kMaxHeldExperts + 1];
    uint32_t own_in_warp[kWarps];
    BlockExchange exchange;
  };

  // Calls visit(row, key) in whole warps, each for its own stretch of rows, in order. The key is -1
  // past the last row.
  template <typename Visit>
  static LORAPLEX_DEVICE void ForEachPair(const Args& args, const Visit& visit) {
    const int stretch = Pieces(args.rows, kWarps);
    const int end = Min(args.rows, (WarpIndex() + 1) * stretch);
    for (int first = WarpIndex() * stretch; first < end; first += kBatch * kWarp) {
      int ids[kBatch];
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        ids[i] = args.pairs.experts[Min(first + i * kWarp + Lane(), end - 1)];
      }
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kWarp + Lane(), expert = ids[i] - args.pairs.first_expert;
        const int key = expert >= 0 && expert < args.experts ? expert : args.experts;
        visit(row, row < end ? key : -1);
      }
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const int own = BlockIndex().x;
    for (int i = ThreadIndex(); i <= own; i += kThreads) shared.counts[i] = 0;
    SyncBlock();
    uint32_t found = 0;
    ForEachPair(args, [&](int, int key) {
      if (key >= 0 && key <= own) AtomicAdd(&shared.counts[key], 1);
      found += key == own;
    });
    found = ReduceLanes(found, Plus());
    if (Lane() == 0) shared.own_in_warp[WarpIndex()] = found;
    SyncBlock();

    const int tile_rows = PairTileRows(args.rows, args.experts);
    // Tiles in the high half, and rows in the low.
    uint64_t before = 0;
    for (int i = ThreadIndex(); i < own; i += kThreads) {
      before += static_cast<uint64_t>(Pieces(shared.counts[i], tile_rows)) << 32 | shared.counts[i];
    }
    before = ReduceBlock<kThreads>(before, Plus(), shared.exchange);
    const auto first_tile = static_cast<int>(before >> 32), first = static_cast<int>(before);

    const bool held = own < args.experts;
    const int count = held ? static_cast<int>(shared.counts[own]) : 0;
    const int tiles =
        held ? Pieces(count, tile_rows) : MostPairTiles(args.rows, args.experts) - first_tile;
    for (int i = ThreadIndex(); i < tiles; i += kThreads) {
      PairTiles(args.pairs)[first_tile + i] = {own, first + i * tile_rows,
                                               held ? Min(tile_rows, count - i * tile_rows) : 0};
    }

    if (found == 0) return;
    int32_t* next = PairOrder(args.pairs, args.rows, args.experts) + first;
    for (int warp = 0; warp < WarpIndex(); ++warp) next += shared.own_in_warp[warp];
    ForEachPair(args, [&](int row, int key) {
      const uint32_t matches = Ballot(key == own);
      if (key == own) next[CountBits(matches & ((1u << Lane()) - 1))] = row;
      next += CountBits(matches);
    });
  }
};

}  // namespace

int64_t SortedPairsBytes(int32_t rows, int32_t held_experts) {
  return MostPairTiles(rows, held_experts) * sizeof(RowTile) + rows * sizeof(int32_t);
}

LaunchStatus SortPairs(const Pairs& pairs, int32_t rows, int32_t held_experts, Stream stream) {
  if (held_experts > kMaxHeldExperts) return {"a rank holds more than 4096 experts"};
  return Launch<SortKernel>({rows > 0 ? held_experts + 1 : 0}, {pairs, rows, held_experts}, stream);
}

}  // namespace loraplex::cuda
