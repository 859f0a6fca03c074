#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {
namespace {

// A warp's inputs in one turn are at most this many bytes of a row.
constexpr int kMostTurnBytes = 256;

// Fills LoraScratch's `shrunk` and `effects`. An item is one step of one run, and the blocks of a
// window and part take its items in turn. Where there are few, several blocks split the inputs of
// each, and the last of them to finish adds up their sums.
//
// No byte of A is used twice in a block, so it goes straight to registers. `kWhole` promises
// aligned rows of whole turns.
template <typename T, bool kWhole, int kRunRows>
struct ShrinkKernel : Kernel {
  using Args = LoraArgs;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kMinBlocks = !kWhole ? 2 : kRunRows == kShortRun ? 5 : 4;
  // Expand finds the runs before its own wait.
  static constexpr NextStarts kNextStarts = NextStarts::kAfterWait;

  static constexpr int kTiles = kRunRows / 8;
  static constexpr int kInPack = sizeof(Pack) / sizeof(T);
  // A lane has this many packs of each of its rows in flight.
  static constexpr int kBatch = kTiles == 1 ? 4 : 2;
  static constexpr int kWarpInputs = kBatch * 4 * kInPack;
  static constexpr int kMostSplits = 8;

  struct Shared {
    float of_warp[kWarps][kRunRows * kRankStep];
    BlockExchange exchange;
  };

  // A lane's packs of a row that has `left` inputs from `from` on.
  static LORAPLEX_DEVICE void FetchRow(const T* from, int left, Pack (&packs)[kBatch]) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int at = i * 4 * kInPack;
      packs[i] = kWhole ? Load<Pack>(from + at) : FetchWords<4>(from + at, left - at);
    }
  }

  // Leaves each warp's sums in shared memory. Tiles are filled up with the last rank and the last
  // row. `x` is the lane's own row of the window.
  static LORAPLEX_DEVICE void MultiplyRun(int inputs, const RankStep& step, const T* x, int start,
                                          int rows, int split, int splits, Shared& shared) {
    const T *a[2], *of_tile[kTiles];
    LORAPLEX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t rank = step.first + Min(Quad() + 8 * half, step.count - 1);
      a[half] = static_cast<const T*>(step.record->a) + rank * inputs;
    }
    LORAPLEX_UNROLL
    for (int n = 0; n < kTiles; ++n) of_tile[n] = Shuffle(x, start + Min(Quad() + 8 * n, rows - 1));
    float sums[kTiles][4] = {};
    LORAPLEX_ROLLED
    for (int k = (split * kWarps + WarpIndex()) * kWarpInputs; k < inputs;
         k += splits * kWarps * kWarpInputs) {
      const int column = k + InQuad() * kInPack;
      Pack upper[kBatch], lower[kBatch], of_x[kTiles][kBatch];
      FetchRow(a[0] + column, inputs - column, upper);
      FetchRow(a[1] + column, inputs - column, lower);
      LORAPLEX_UNROLL
      for (int n = 0; n < kTiles; ++n) FetchRow(of_tile[n] + column, inputs - column, of_x[n]);
      LORAPLEX_UNROLL
      for (int i = 0; i < kTiles * kBatch; ++i) {
        const int n = i % kTiles, pack = i / kTiles;
        MultiplyPacks<T>(sums[n], upper[pack], lower[pack], of_x[n][pack]);
      }
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int row = i / 4 * 8 + 2 * InQuad() + i % 2, rank = Quad() + i % 4 / 2 * 8;
      shared.of_warp[WarpIndex()][row * kRankStep + rank] = sums[i / 4][i % 4];
    }
  }

  static LORAPLEX_DEVICE void StoreSums(const Shared& shared, const RankStep& step, int rows,
                                        float* to) {
    LORAPLEX_ROLLED
    for (int i = ThreadIndex(); i < rows * kRankStep; i += kThreads) {
      float sum = 0;
      LORAPLEX_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) sum += shared.of_warp[warp][i];
      to[i] = i % kRankStep < step.count ? sum * step.scale : 0;
    }
  }

  static LORAPLEX_DEVICE void AddSplits(const float* partials, int splits, int rows, float* to) {
    LORAPLEX_ROLLED
    for (int i = ThreadIndex(); i < rows * kRankStep; i += kThreads) {
      float terms[kMostSplits], sum = 0;
      LORAPLEX_UNROLL
      for (int j = 0; j < kMostSplits; ++j) {
        terms[j] = j < splits ? partials[j * kWindow * kRankStep + i] : 0;
      }
      LORAPLEX_UNROLL
      for (const float term : terms) sum += term;
      to[i] = sum;
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const auto& [linear, scratch] = args;
    const int inputs = linear.weight.shape.inputs, blocks = GridSize().y;
    // The parts of a window are neighbours, so that x comes from memory once.
    const int part = BlockIndex().x % scratch.parts, window = BlockIndex().x / scratch.parts;
    const WindowPlace own = WindowPlace::Find<kRunRows>(linear, window);
    const LoraRecord* const chain = own.records != nullptr ? own.records + part : nullptr;
    const ChainSummary summary(chain);
    if (BlockIndex().y == 0 && WarpIndex() == 0 && own.row >= 0) {
      scratch.Effects(part, own.row) = summary.effects;
    }
    const T* const x = Address<T>(linear.x, InputRow(linear.pairs, Max(0, own.row)), 0);
    const int own_items = own.run_rows > 0 ? summary.steps : 0, through = ScanLanes(own_items);
    const int items = Shuffle(through, kWarp - 1);
    if (items == 0) return;
    const int most_splits = Min(kMostSplits, Pieces(inputs, kWarps * kWarpInputs));
    const int splits = Max(1, Min(blocks / items, most_splits));

    LORAPLEX_ROLLED
    for (int unit = BlockIndex().y; unit < items * splits; unit += blocks) {
      const int item = unit / splits, split = unit % splits, start = OwnerOf(item, through);
      const int index = item - Shuffle(through - own_items, start);
      const int rows = Shuffle(own.run_rows, start);
      const RankStep step(Shuffle(chain, start), index);
      MultiplyRun(inputs, step, x, start, rows, split, splits, shared);
      SyncBlock();
      float* const shrunk = scratch.Shrunk(index, part, window * kWindow + start);
      if (splits == 1) {
        StoreSums(shared, step, rows, shrunk);
        SyncBlock();
        continue;
      }
      const int first = BlockIndex().x * blocks + item * splits;
      float* const partials = scratch.partials + first * kWindow * kRankStep;
      StoreSums(shared, step, rows, partials + split * kWindow * kRankStep);
      if (ArrivesLast(linear.counters + first, splits, shared.exchange)) {
        AddSplits(partials, splits, rows, shrunk);
      }
    }
  }
};

}  // namespace

int64_t ScratchBytes(const LinearArgs& args) {
  return args.lora.table != nullptr ? LoraScratch(args).bytes : 0;
}

LaunchStatus Shrink(const LinearArgs& args, Stream stream) {
  if (args.lora.table == nullptr) return {};
  if (args.x.type != args.weight.type) return {"Shrink: x is not of the weight's type"};
  const LoraArgs own{args, LoraScratch(args)};
  const WeightShape& shape = args.weight.shape;
  const Dim grid{Pieces(args.rows, kWindow) * shape.parts, own.scratch.shrink_blocks};
  return WithFloatType(args.weight.type, [&](auto element) {
    using T = decltype(element);
    // float32 is for checking, and not worth more kernels.
    if constexpr (sizeof(T) == 2) {
      if (shape.inputs * sizeof(T) % kMostTurnBytes == 0 && HasAlignedOctets(args.x)) {
        return args.lora.long_runs ? Launch<ShrinkKernel<T, true, kWindow>>(grid, own, stream)
                                   : Launch<ShrinkKernel<T, true, kShortRun>>(grid, own, stream);
      }
    }
    return Launch<ShrinkKernel<T, false, kWindow>>(grid, own, stream);
  });
}

}  // namespace loraplex::cuda
