#include "backends/kernels/cuda/rowwise.h"

#include "backends/kernels/cuda/cooperate.h"

namespace loraplex::cuda {
namespace {

// `kRunThreads` for each run: a block, or some lanes of a warp.
template <int kRunThreads>
struct NormKernel : Kernel {
  using Args = RmsNormArgs;
  using Shared = BlockExchange;
  static constexpr int kThreads = Max(kRunThreads, 128);
  static constexpr int kMinBlocks = 1024 / kThreads;
  static constexpr int kRuns = kThreads / kRunThreads;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const int run = BlockIndex().x * kRuns + ThreadIndex() / kRunThreads, row = run / args.runs;
    Normalize<kRunThreads>(args.x, row, run % args.runs * args.width,
                           row < args.rows ? args.width : 0, args.norm, shared);
  }
};

template <int kRunThreads>
LaunchStatus LaunchNorm(const RmsNormArgs& args, Stream stream) {
  using Typed = NormKernel<kRunThreads>;
  return Launch<Typed>({Pieces(args.rows * args.runs, Typed::kRuns)}, args, stream);
}

// A block for each row.
struct SumSquaresKernel : Kernel {
  using Args = SumSquaresArgs;
  using Shared = BlockExchange;
  static constexpr int kThreads = 256;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const int row = BlockIndex().x;
    float squares = 0;
    for (int column = ThreadIndex() * kOctet; column < args.width; column += kThreads * kOctet) {
      const Octet values = Read(args.x, row, column, args.width - column);
      LORAPLEX_UNROLL
      for (const float value : values.at) squares += value * value;
    }
    squares = ReduceBlock<kThreads>(squares, Plus(), shared);
    if (ThreadIndex() == 0) args.out[row * args.out_stride] = squares;
  }
};

// The base of kernels with a thread for each octet of each row.
struct OctetKernel : Kernel {
  static constexpr int kThreads = 128;

  static Dim Grid(int rows, int width) { return {rows, Pieces(width, kThreads * kOctet)}; }
  static LORAPLEX_DEVICE int Column() {
    return (BlockIndex().y * kThreads + ThreadIndex()) * kOctet;
  }
};

struct ShareNormKernel : OctetKernel {
  using Args = RmsNormOfShareArgs;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int row = BlockIndex().x, column = Column(), count = args.width - column;
    if (count <= 0) return;
    Octet values = Read(args.x, row, column, count);
    const Octet factors = Read(args.norm.weight + column, count);
    float squares = 0;
    for (int rank = 0; rank < args.ranks; ++rank) {
      squares += args.squares[rank * args.rank_stride + row * args.row_stride];
    }
    Scale(values, 1 / sqrtf(squares / static_cast<float>(args.whole_width) + args.norm.epsilon));
    Scale(values, factors);
    Write(args.norm.out, row, column, count, values);
  }
};

struct SoftCapKernel : OctetKernel {
  using Args = SoftCapArgs;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int row = BlockIndex().x, column = Column(), count = args.width - column;
    if (count <= 0) return;
    Octet logits = Read(args.logits, row, column, count);
    // tanhf is good to 2 ulps. The device's tanh instruction has only 11 bits.
    LORAPLEX_UNROLL
    for (float& logit : logits.at)
      logit = fabsf(logit) < INFINITY ? args.cap * tanhf(logit / args.cap) : NAN;
    Write(args.logits, row, column, count, logits);
  }
};

// A warp for each row.
struct RouteKernel : Kernel {
  using Args = RouteArgs;
  static constexpr int kThreads = kWarp;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int row = BlockIndex().x;
    const float* const logits = args.logits + row * args.logits_stride;
    float* const weights = args.weights + row * args.weights_stride;
    uint64_t last = 0;
    float largest = 0, total = 0;
    for (int slot = 0; slot < args.top_k; ++slot) {
      uint64_t best = 0;
      for (int expert = Lane(); expert < args.num_experts; expert += kWarp) {
        const uint64_t key = RankKey(logits[expert], expert);
        if (slot == 0 || key < last) best = Max(best, key);
      }
      last = ReduceLanes(best, Larger());
      const float logit = logits[IndexOfKey(last)];
      if (slot == 0) largest = logit;
      const float weight = expf(logit - largest);
      total += weight;
      if (slot % kWarp != Lane()) continue;
      args.experts[row * args.experts_stride + slot] = IndexOfKey(last);
      weights[slot] = weight;
    }
    if (!args.renormalize) {
      total = 0;
      for (int expert = Lane(); expert < args.num_experts; expert += kWarp) {
        total += expf(logits[expert] - largest);
      }
      total = ReduceLanes(total, Plus());
    }
    for (int slot = Lane(); slot < args.top_k; slot += kWarp) weights[slot] /= total;
  }
};

struct SumPairsKernel : OctetKernel {
  using Args = SumPairsArgs;
  static constexpr int kMinBlocks = 6;
  static constexpr int kBatch = 4;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int token = BlockIndex().x, column = Column();
    const int count = args.width - column;
    if (count <= 0) return;
    const RawOctet before = Fetch(args.out, token, column, args.accumulate ? count : 0);
    Octet sums = {};
    for (int slot = 0; slot < args.slots; slot += kBatch) {
      RawOctet raw[kBatch];
      LORAPLEX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        raw[i] = Fetch(args.pairs, token * args.slots + slot + i, column,
                       slot + i < args.slots ? count : 0);
      }
      LORAPLEX_UNROLL
      for (const RawOctet& one : raw) Add(sums, Decode(one, args.pairs.type));
    }
    Add(sums, Decode(before, args.out.type));
    Write(args.out, token, column, count, sums);
  }
};

}  // namespace

LaunchStatus RmsNorm(const RmsNormArgs& args, Stream stream) {
  // The first is for the norms of heads.
  return args.width <= 256 ? LaunchNorm<8>(args, stream) : LaunchNorm<256>(args, stream);
}

LaunchStatus SumSquares(const SumSquaresArgs& args, Stream stream) {
  return Launch<SumSquaresKernel>({args.rows}, args, stream);
}

LaunchStatus RmsNormOfShare(const RmsNormOfShareArgs& args, Stream stream) {
  return Launch<ShareNormKernel>(OctetKernel::Grid(args.rows, args.width), args, stream);
}

LaunchStatus SoftCap(const SoftCapArgs& args, Stream stream) {
  return Launch<SoftCapKernel>(OctetKernel::Grid(args.rows, args.width), args, stream);
}

LaunchStatus Route(const RouteArgs& args, Stream stream) {
  if (args.top_k > args.num_experts) return {"Route: top_k is above the number of experts"};
  return Launch<RouteKernel>({args.rows}, args, stream);
}

LaunchStatus SumPairs(const SumPairsArgs& args, Stream stream) {
  return Launch<SumPairsKernel>(OctetKernel::Grid(args.tokens, args.width), args, stream);
}

}  // namespace loraplex::cuda
