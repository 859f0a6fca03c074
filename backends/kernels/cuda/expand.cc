#include <algorithm>
#include <type_traits>

#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"
#include "backends/kernels/cuda/weight_layout.h"

namespace loraplex::cuda {
namespace {

constexpr int kExpandWarps = 4;
// The outputs that a warp takes at once.
constexpr int kSlice = 8 * kOctet;

// Fills LoraScratch's `change` with t B^T, where t is what Shrink left. It is a TF32 product in
// every dtype: TF32 holds a 16-bit B exactly, and has the range that the float32 t needs.
//
// The warps of a window are shared out among its runs, and those of a run take its slices of the
// outputs in turn. Member t of quad g reads ranks 4t to 4t + 3 of the slice's g-th octet, and ends
// up with that octet for rows 2t and 2t + 1 of each tile. `kWhole` promises whole slices, and a
// change of type T.
template <typename T, bool kWhole, int kRunRows>
struct ExpandKernel : Kernel {
  using Args = LoraArgs;
  static constexpr int kThreads = kExpandWarps * kWarp;
  static constexpr int kMinBlocks = !kWhole ? 2 : kRunRows == kShortRun ? 6 : 3;
  static constexpr bool kWaitsItself = true;

  static constexpr int kTiles = kRunRows / 8;

  struct RunOfRows {
    const LoraRecord* records;
    int place;
    int rows;
    // The rows of the output that the lane writes.
    int own_rows[kTiles][2];
  };

  static LORAPLEX_DEVICE RunOfRows RunAt(const WindowPlace& own, int start) {
    RunOfRows run{Shuffle(own.records, start), BlockIndex().x * kWindow + start,
                  Shuffle(own.run_rows, start)};
    LORAPLEX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      run.own_rows[i / 2][i % 2] = Shuffle(own.row, Min(start + RowInRun(i), kWindow - 1));
    }
    return run;
  }

  // The i-th of the lane's rows.
  static LORAPLEX_DEVICE int RowInRun(int i) { return i / 2 * 8 + 2 * InQuad() + i % 2; }

  // Starts a slice of the first record's B on its way to L2.
  static LORAPLEX_DEVICE void PrefetchSlice(const WeightShape& shape, const LoraRecord* records,
                                            int slice) {
    const OutputTile tile = FindTile(shape, slice, kSlice);
    const int outputs = shape.part_outputs[tile.part], first = tile.first + Lane() % 2 * kSlice / 2;
    if (first >= outputs) return;
    const LoraRecord& record = records[tile.part];
    LORAPLEX_ROLLED
    for (int rank = Lane() / 2; rank < record.rank; rank += kWarp / 2) {
      Prefetch(static_cast<const T*>(record.b) + (int64_t{rank} * outputs + first));
    }
  }

  // `b` is at the step's first rank and the lane's octet, and `t` at the run's first row.
  template <typename Count>
  static LORAPLEX_DEVICE void AddStep(const Rows& b, int ranks, Count count, const float* t,
                                      int rows, float (&sums)[kTiles][kOctet / 2][4]) {
    using Operand = std::conditional_t<std::is_same_v<T, float>, float, Tf32>;
    RawOctet raw[4];
    LORAPLEX_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Ranks past the last meet zeros in t, so any of the record's will do.
      raw[i] = Fetch(b, Min(4 * InQuad() + i, ranks - 1), 0, count);
    }
    Pack of_t[kTiles];
    LORAPLEX_UNROLL
    for (int n = 0; n < kTiles; ++n) {
      of_t[n] = Load<Pack>(t + (Min(8 * n + Quad(), rows - 1) * kRankStep + 4 * InQuad()));
      if constexpr (!std::is_same_v<T, float>) {
        LORAPLEX_UNROLL
        for (uint32_t& word : of_t[n].word) word = RoundToTf32(FloatOf(word));
      }
    }
    LORAPLEX_UNROLL
    for (int pair = 0; pair < kOctet / 2; ++pair) {
      Pack even, odd;
      LORAPLEX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Octet values = Decode(raw[i], kTypeOf<T>);
        even.word[i] = BitsOf(values.at[2 * pair]);
        odd.word[i] = BitsOf(values.at[2 * pair + 1]);
      }
      LORAPLEX_UNROLL
      for (int n = 0; n < kTiles; ++n) MultiplyPacks<Operand>(sums[n][pair], even, odd, of_t[n]);
    }
  }

  static LORAPLEX_DEVICE void ExpandSlice(const Args& args, const RunOfRows& run, int slice) {
    const WeightShape& shape = args.linear.weight.shape;
    const OutputTile tile = FindTile(shape, slice, kSlice);
    const int outputs = shape.part_outputs[tile.part], first = tile.first + Quad() * kOctet;
    std::conditional_t<kWhole, Whole, int> count = {};
    if constexpr (!kWhole) count = outputs - first;

    float sums[kTiles][kOctet / 2][4] = {};
    int step = 0;
    LORAPLEX_ROLLED
    for (const LoraRecord* record = run.records + tile.part; record != nullptr;
         record = record->next) {
      T* const b = static_cast<T*>(const_cast<void*>(record->b)) + first;
      const int ranks = record->rank;
      LORAPLEX_ROLLED
      for (int rank = 0; rank < ranks; rank += kRankStep, ++step) {
        AddStep({b + int64_t{rank} * outputs, outputs, kTypeOf<T>}, ranks - rank, count,
                args.scratch.Shrunk(step, tile.part, run.place), run.rows, sums);
      }
    }
    if (step == 0) return;

    Rows change = args.scratch.change;
    if (kWhole) change.type = kTypeOf<T>;
    const int column = shape.FirstOutput(tile.part) + first;
    LORAPLEX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      Octet values;
      LORAPLEX_UNROLL
      for (int j = 0; j < kOctet; ++j) values.at[j] = sums[i / 2][j / 2][j % 2 * 2 + i % 2];
      if (RowInRun(i) < run.rows) Write(change, run.own_rows[i / 2][i % 2], column, count, values);
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const WeightShape& shape = args.linear.weight.shape;
    const WindowPlace own = WindowPlace::Find<kRunRows>(args.linear, BlockIndex().x);
    const uint32_t starts = Ballot(own.run_rows > 0);
    const int runs = CountBits(starts), through = CountBits(starts << (kWarp - 1 - Lane()));
    const int warps = GridSize().y * kExpandWarps,
              warp = BlockIndex().y * kExpandWarps + WarpIndex();
    const int slices = TilesBefore(shape, shape.parts, kSlice);
    const int sharers = Max(1, Min(slices, warps / Max(1, runs)));
    // The B of a long run is in the cache for all its windows but the first.
    const int ahead = kRunRows == kShortRun ? tuning::kSlicesAhead * sharers : 0;

    LORAPLEX_ROLLED
    for (int unit = warp; unit < runs * sharers; unit += warps) {
      const RunOfRows run = RunAt(own, OwnerOf(unit / sharers, through));
      const int first = unit % sharers;
      LORAPLEX_ROLLED
      for (int slice = first - ahead; slice < slices; slice += sharers) {
        if (ahead > 0 && slice + ahead < slices) PrefetchSlice(shape, run.records, slice + ahead);
        if (slice == first && unit == warp) WaitForEarlierKernels<ExpandKernel>();
        if (slice >= first) ExpandSlice(args, run, slice);
      }
    }
    if (warp >= runs * sharers) WaitForEarlierKernels<ExpandKernel>();
  }
};

}  // namespace

LaunchStatus Expand(const LinearArgs& args, Stream stream) {
  if (args.lora.table == nullptr || args.rows == 0) return {};
  const LoraArgs own{args, LoraScratch(args)};
  const WeightShape& shape = args.weight.shape;
  const int windows = Pieces(args.rows, kWindow);
  const int wanted = Multiprocessors() *
                     (args.lora.long_runs ? tuning::kLongExpandBlocks : tuning::kShortExpandBlocks);
  const int most =
      Pieces(Min(args.rows, kWindow) * TilesBefore(shape, shape.parts, kSlice), kExpandWarps);
  const Dim grid{windows, Max(1, Min(most, wanted / windows))};
  return WithFloatType(args.weight.type, [&](auto element) {
    using T = decltype(element);
    // float32 is for checking, and not worth more kernels.
    if constexpr (sizeof(T) == 2) {
      const auto whole = [](int outputs) { return outputs % kSlice == 0; };
      if (std::ranges::all_of(shape.part_outputs, whole) && args.out.type == args.weight.type) {
        return args.lora.long_runs ? Launch<ExpandKernel<T, true, kWindow>>(grid, own, stream)
                                   : Launch<ExpandKernel<T, true, kShortRun>>(grid, own, stream);
      }
    }
    return Launch<ExpandKernel<T, false, kShortRun>>(grid, own, stream);
  });
}

}  // namespace loraplex::cuda
