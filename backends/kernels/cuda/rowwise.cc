#include "backends/kernels/cuda/rowwise.h"

#include <type_traits>

#include "backends/kernels/cuda/activations.h"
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

struct GateKernel : OctetKernel {
  using Args = GateArgs;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const int row = BlockIndex().x, column = Column(), count = args.width - column;
    if (count <= 0) return;
    const Octet gates = Read(args.gates, row, column, count);
    Octet values = Read(args.x, row, column, count);
    if (args.activation == Activation::kSigmoid) {
      LORAPLEX_UNROLL
      for (int i = 0; i < kOctet; ++i) values.at[i] *= Sigmoid(gates.at[i]);
    } else {
      ApplyGate(gates, args.activation == Activation::kGeGlu, values);
    }
    Write(args.x, row, column, count, values);
  }
};

// Scores decide which experts run, so they do without the quick instructions.
LORAPLEX_DEVICE float ExactSigmoid(float x) { return 1 / (1 + expf(-x)); }

// A Ranking holds the RankKeys of one row.
struct Ranking {
  // This is zero for an expert whose group was not picked.
  uint64_t of_expert[kMaxRankedExperts];
  uint64_t of_group[kMaxRankedExperts / 2];
};

// Fills the ranking, in a block of one warp.
LORAPLEX_DEVICE void RankExperts(const RouteArgs& args, const float* logits, Ranking& ranking) {
  const RouteRule& rule = args.rule;
  const auto choice = [&](int expert) {
    const float score = rule.sigmoid ? ExactSigmoid(logits[expert]) : logits[expert];
    return args.choice_bias != nullptr ? score + args.choice_bias[expert] : score;
  };
  for (int expert = Lane(); expert < args.num_experts; expert += kWarp) {
    ranking.of_expert[expert] = RankKey(choice(expert), expert);
  }
  SyncBlock();
  if (rule.top_groups >= rule.groups) return;

  const int size = args.num_experts / rule.groups;
  for (int group = Lane(); group < rule.groups; group += kWarp) {
    uint64_t best = 0, second = 0;
    for (int i = 0; i < size; ++i) {
      const uint64_t key = ranking.of_expert[group * size + i];
      second = Max(second, Min(best, key));
      best = Max(best, key);
    }
    ranking.of_group[group] = RankKey(choice(IndexOfKey(best)) + choice(IndexOfKey(second)), group);
  }
  SyncBlock();
  for (int group = Lane(); group < rule.groups; group += kWarp) {
    int better = 0;
    for (int i = 0; i < rule.groups; ++i) better += ranking.of_group[i] > ranking.of_group[group];
    if (better < rule.top_groups) continue;
    for (int i = 0; i < size; ++i) ranking.of_expert[group * size + i] = 0;
  }
  SyncBlock();
}

// A warp for each row. With `kPlain`, scores are a softmax and weights have no scales.
template <bool kPlain>
struct RouteKernel : Kernel {
  using Args = RouteArgs;
  using Shared = std::conditional_t<kPlain, Kernel::Shared, Ranking>;
  static constexpr int kThreads = kWarp;

  static LORAPLEX_DEVICE uint64_t KeyOf(const float* logits, const Shared& shared, int expert) {
    if constexpr (kPlain) {
      return RankKey(logits[expert], expert);
    } else {
      return shared.of_expert[expert];
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const int row = BlockIndex().x;
    const float* const logits = args.logits + row * args.logits_stride;
    float* const weights = args.weights + row * args.weights_stride;
    const bool sigmoid = !kPlain && args.rule.sigmoid;
    if constexpr (!kPlain) RankExperts(args, logits, shared);
    uint64_t last = 0;
    float largest = 0, total = 0;
    for (int slot = 0; slot < args.top_k; ++slot) {
      uint64_t best = 0;
      for (int expert = Lane(); expert < args.num_experts; expert += kWarp) {
        const uint64_t key = KeyOf(logits, shared, expert);
        if (slot == 0 || key < last) best = Max(best, key);
      }
      last = ReduceLanes(best, Larger());
      const float logit = logits[IndexOfKey(last)];
      if (slot == 0) largest = logit;
      const float weight = sigmoid ? ExactSigmoid(logit) : expf(logit - largest);
      total += weight;
      if (slot % kWarp != Lane()) continue;
      args.experts[row * args.experts_stride + slot] = IndexOfKey(last);
      weights[slot] = weight;
    }
    if (sigmoid) {
      total = args.rule.renormalize ? total + 1e-20f : 1;
    } else if (!args.rule.renormalize) {
      total = 0;
      for (int expert = Lane(); expert < args.num_experts; expert += kWarp) {
        total += expf(logits[expert] - largest);
      }
      total = ReduceLanes(total, Plus());
    }
    for (int slot = Lane(); slot < args.top_k; slot += kWarp) {
      float weight = weights[slot] / total;
      if constexpr (!kPlain) {
        weight *= args.rule.scale;
        if (args.scales != nullptr)
          weight *= args.scales[args.experts[row * args.experts_stride + slot]];
      }
      weights[slot] = weight;
    }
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

LaunchStatus Gate(const GateArgs& args, Stream stream) {
  if (args.activation == Activation::kNone || args.activation == Activation::kClampedSwiGlu) {
    return {"Gate: the activation is not a function of the gate alone"};
  }
  return Launch<GateKernel>(OctetKernel::Grid(args.rows, args.width), args, stream);
}

LaunchStatus Route(const RouteArgs& args, Stream stream) {
  const RouteRule& rule = args.rule;
  if (args.top_k > args.num_experts) return {"Route: top_k is above the number of experts"};
  if (!rule.sigmoid && (rule.groups > 1 || args.choice_bias != nullptr)) {
    return {"Route: groups and a choice bias need sigmoid scores"};
  }
  if (!rule.sigmoid && rule.scale == 1 && args.scales == nullptr) {
    return Launch<RouteKernel<true>>({args.rows}, args, stream);
  }
  if (args.num_experts > kMaxRankedExperts) {
    return {"Route: a router with sigmoids or scales has more than 2048 experts"};
  }
  if (rule.groups > 1 &&
      (args.num_experts % rule.groups != 0 || args.num_experts < 2 * rule.groups ||
       args.num_experts / rule.groups * rule.top_groups < args.top_k)) {
    return {"Route: the groups are uneven, or hold too few experts"};
  }
  return Launch<RouteKernel<false>>({args.rows}, args, stream);
}

LaunchStatus SumPairs(const SumPairsArgs& args, Stream stream) {
  return Launch<SumPairsKernel>(OctetKernel::Grid(args.tokens, args.width), args, stream);
}

}  // namespace loraplex::cuda
