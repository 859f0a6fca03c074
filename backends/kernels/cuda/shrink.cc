#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {
namespace {

struct ShrinkArgs {
  LinearArgs linear;
  ShrinkPlan plan;
};

// t = strength * scale * x A^T for a window, a part and a split of the inputs. No byte of A is used
// twice in a block, so it goes from memory straight to registers.
template <typename T>
struct ShrinkKernel : Kernel {
  using Args = ShrinkArgs;
  static constexpr int kThreads = kMaxWindow * kRankStep;
  static constexpr int kMinBlocks = 2;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kInPack = sizeof(Pack) / sizeof(T);
  // A warp has this many packs of each row in flight for each lane.
  static constexpr int kBatch = 4;
  static constexpr int kWarpInputs = kBatch * 4 * kInPack;

  struct Shared {
    WindowRow rows[kMaxWindow];
    float of_warp[kWarps][kMaxWindow][kRankStep];
  };

  // This warp's share of 16 ranks from `a` on, by 16 rows. Null rows are absent.
  static LORAPLEX_DEVICE void MultiplyShare(const Args& args, const T* a, int ranks,
                                            const T* const (&x)[2], bool tall,
                                            float (&sums)[2][4]) {
    const int inputs = args.linear.weight.shape.inputs;
    const int split = Pieces(Pieces(inputs, args.plan.splits), kWarpInputs) * kWarpInputs;
    const int begin = BlockIndex().y * split, end = Min(inputs, begin + split);
    for (int k = begin + WarpIndex() * kWarpInputs; k < end; k += kWarps * kWarpInputs) {
      Pack of_a[kBatch][2], of_x[kBatch][2];
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int column = k + (4 * i + InQuad()) * kInPack;
        LORAPLEX_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int rank = Quad() + 8 * half;
          of_a[i][half] =
              FetchWords<4>(a + (int64_t{rank} * inputs + column), rank < ranks ? end - column : 0);
          of_x[i][half] =
              x[half] != nullptr ? FetchWords<4>(x[half] + column, end - column) : Pack{};
        }
      }
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        MultiplyPacks<T>(sums[0], of_a[i][0], of_a[i][1], of_x[i][0]);
        if (tall) MultiplyPacks<T>(sums[1], of_a[i][0], of_a[i][1], of_x[i][1]);
      }
    }
  }

  static LORAPLEX_DEVICE void ShrinkRun(const Args& args, const WindowRow* rows, int count,
                                        Shared& shared) {
    const LinearArgs& linear = args.linear;
    const auto input = [&](int i) -> const T* {
      return i < count ? Address<T>(linear.x, InputRow(linear.pairs, rows[i].row), 0) : nullptr;
    };
    const T* const x[2] = {input(Quad()), input(Quad() + 8)};
    ForEachRecord(rows[0], [&](const LoraRecord& record, int before) {
      for (int first = 0; first < record.rank; first += kRankStep) {
        float sums[2][4] = {};
        const T* a = static_cast<const T*>(record.a) + int64_t{first} * linear.weight.shape.inputs;
        MultiplyShare(args, a, record.rank - first, x, count > 8, sums);
        LORAPLEX_UNROLL
        for (int i = 0; i < 8; ++i) {
          shared.of_warp[WarpIndex()][i / 4 * 8 + 2 * InQuad() + i % 2][Quad() + i % 4 / 2 * 8] =
              sums[i / 4][i % 4];
        }
        SyncBlock();
        const int row = ThreadIndex() / kRankStep, rank = ThreadIndex() % kRankStep;
        if (row < count && first + rank < record.rank) {
          float sum = 0;
          LORAPLEX_UNROLL
          for (int warp = 0; warp < kWarps; ++warp) sum += shared.of_warp[warp][row][rank];
          rows[row].t[BlockIndex().y * rows[row].room + before + first + rank] =
              sum * (record.strength * record.scale);
        }
        SyncBlock();
      }
    });
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    // The parts of a window are neighbours, so that x comes from memory once.
    const int parts = args.linear.weight.shape.parts;
    const int first = BlockIndex().x / parts * args.plan.window;
    const int count = Min(args.plan.window, args.linear.rows - first);
    if (ThreadIndex() < count) {
      shared.rows[ThreadIndex()] =
          FindRow(args.linear, args.plan.splits, first + ThreadIndex(), BlockIndex().x % parts);
    }
    SyncBlock();
    ForEachRun(shared.rows, count,
               [&](int start, int rows) { ShrinkRun(args, shared.rows + start, rows, shared); });
  }
};

}  // namespace

int64_t ScratchBytes(const LinearArgs& args) {
  return args.lora.total_ranks * args.pairs.slots * args.weight.shape.parts *
         PlanShrink(args).splits * sizeof(float);
}

LaunchStatus Shrink(const LinearArgs& args, Stream stream) {
  if (args.lora.table == nullptr) return {};
  if (args.x.type != args.weight.type) return {"Shrink: x is not of the weight's type"};
  const ShrinkPlan plan = PlanShrink(args);
  const Dim grid{Pieces(args.rows, plan.window) * args.weight.shape.parts, plan.splits};
  return WithFloatType(args.weight.type, [&](auto element) {
    return Launch<ShrinkKernel<decltype(element)>>(grid, {args, plan}, stream);
  });
}

}  // namespace loraplex::cuda
