#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/lora_window.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {
namespace {

struct ShrinkArgs {
  LinearArgs linear;
  ShrinkPlan plan;
  int split_inputs;
};

// t = strength * scale * x A^T for a window, a part and a split of the inputs. No byte of A is used
// twice in a block, so it goes from memory straight to registers.
template <typename T>
struct ShrinkKernel : Kernel {
  using Args = ShrinkArgs;
  static constexpr int kThreads = kMaxWindow * kRankStep;
  static constexpr int kMinBlocks = sizeof(T) == 2 ? 2 : 1;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kInPack = sizeof(Pack) / sizeof(T);
  // A warp has this many packs of each row in flight for each lane.
  static constexpr int kBatch = 4;
  static constexpr int kWarpInputs = kBatch * 4 * kInPack;

  struct Shared {
    WindowRow rows[kMaxWindow];
    float of_warp[kWarps][kMaxWindow][kRankStep];
  };

  // A lane's packs of a row that has `left` inputs from `from` on.
  static LORAPLEX_DEVICE void FetchRow(const T* from, int left, Pack (&packs)[kBatch]) {
    constexpr int kStep = 4 * kInPack;
    if (left <= 0 || (left % kInPack == 0 && IsAligned<Pack>(from))) {
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i)
        packs[i] = i * kStep < left ? Load<Pack>(from + i * kStep) : Pack{};
    } else {
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) packs[i] = FetchWords<4>(from + i * kStep, left - i * kStep);
    }
  }

  // This warp's share of 16 ranks from `a` on, by `rows` rows. The quad's are at `x`.
  static LORAPLEX_DEVICE void MultiplyShare(const Args& args, const T* a, int ranks,
                                            const T* const (&x)[2], int rows, float (&sums)[2][4]) {
    const int inputs = args.linear.weight.shape.inputs;
    const int begin = BlockIndex().y * args.split_inputs,
              end = Min(inputs, begin + args.split_inputs);
    for (int k = begin + WarpIndex() * kWarpInputs; k < end; k += kWarps * kWarpInputs) {
      const int column = k + InQuad() * kInPack;
      Pack of_a[2][kBatch], of_x[2][kBatch];
      LORAPLEX_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int own = Quad() + 8 * half;
        FetchRow(a + (own * inputs + column), own < ranks ? end - column : 0, of_a[half]);
        FetchRow(x[half] + column, own < rows ? end - column : 0, of_x[half]);
      }
      LORAPLEX_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (8 * half >= rows) break;
        LORAPLEX_UNROLL
        for (int i = 0; i < kBatch; ++i)
          MultiplyPacks<T>(sums[half], of_a[0][i], of_a[1][i], of_x[half][i]);
      }
    }
  }

  static LORAPLEX_DEVICE void ShrinkRun(const Args& args, const WindowRow* rows, int count,
                                        Shared& shared) {
    const LinearArgs& linear = args.linear;
    const auto input = [&](int i) -> const T* {
      return Address<T>(linear.x, InputRow(linear.pairs, rows[Min(i, count - 1)].row), 0);
    };
    const T* const x[2] = {input(Quad()), input(Quad() + 8)};
    ForEachRecord(rows[0], [&](const LoraRecord& record, int before) {
      for (int first = 0; first < record.rank; first += kRankStep) {
        float sums[2][4] = {};
        const T* a = static_cast<const T*>(record.a) + int64_t{first} * linear.weight.shape.inputs;
        MultiplyShare(args, a, record.rank - first, x, count, sums);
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
          FindRow(args.linear, args.plan, first + ThreadIndex(), BlockIndex().x % parts);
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
    using Typed = ShrinkKernel<decltype(element)>;
    const int turns = Pieces(args.weight.shape.inputs, plan.splits * Typed::kWarpInputs);
    return Launch<Typed>(grid, {args, plan, turns * Typed::kWarpInputs}, stream);
  });
}

}  // namespace loraplex::cuda
