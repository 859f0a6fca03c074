// This kernel computes paged attention on tensor cores, for decode and for prefill chunks.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_TILE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_TILE_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/kv_cache.h"
#include "backends/kernels/cuda/tensor_cores.h"
#include "backends/kernels/cuda/tuning.h"

namespace loraplex::cuda {

inline constexpr int kWarpQueries = 16;
// In the scratch, a query's sums are followed by its largest score, its total weight, and padding.
inline constexpr int kPartialTail = 4;

// A TileKind says what a kernel has code for, besides plain heads.
enum class TileKind {
  kPlain,
  kCapped,
  kSinks,
  // These two have both a cap and sinks. Their heads pass a warp's registers, so the warps of a
  // block have the same queries, and each takes a slice of the columns.
  kWide,
  kLatent,
};

inline constexpr int kWideSlices = 4;
// A slice has this many of a value's columns.
inline constexpr int kSliceDim = 128;
// A latent key has up to this many columns before its value.
inline constexpr int kMostBeforeLatent = 128;

constexpr bool IsWide(TileKind kind) { return kind >= TileKind::kWide; }
constexpr int TileQueries(TileKind kind, int warps) {
  return IsWide(kind) ? kWarpQueries : warps * kWarpQueries;
}

struct AttentionTileArgs {
  AttendArgs attend;
  int least_split_blocks;
  // The scratch is [tiles, splits, partial_queries, value_dim + kPartialTail].
  int partial_queries;
};

// A query is one head of one row. A tile is TileQueries of them, all of one run and one KV
// head, so that keys and values are read once for them. A block takes a tile and a split of its
// keys, and the last of a tile's blocks to finish merges the splits. A warp has `kDim` columns of
// each value, and heads are padded to fill them.
//
// The cache holds T. Float8 codes are widened in registers and multiplied as float16, whichever
// 16-bit type the model has, since the device converts to no other.
template <typename T, int kDim, int kWarps, TileKind kKind>
struct AttentionKernel : Kernel {
  using Args = AttentionTileArgs;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr bool kWide = IsWide(kKind);
  static constexpr bool kLatent = kKind == TileKind::kLatent;
  static constexpr bool kMayCap = kWide || kKind == TileKind::kCapped;
  static constexpr bool kMaySink = kWide || kKind == TileKind::kSinks;
  static constexpr int kQueries = TileQueries(kKind, kWarps);
  static constexpr int kSlices = kWide ? kWarps : 1;
  // A warp has this many columns of each query and key.
  static constexpr int kKeyDim = kLatent ? kDim + kMostBeforeLatent / kSlices : kDim;
  // With heads of 256, a lane's queries and sums alone take 192 registers.
  static constexpr int kMinBlocks = kWarps == 1 ? 8 : kSlices * kDim <= 128 ? 3 : 2;
  static constexpr bool kCodes = std::is_same_v<T, Float8>;
  static constexpr int kPerPack = sizeof(Pack) / sizeof(T);
  using Operand = std::conditional_t<kCodes, Float16, T>;

  // The padding puts the rows that one load reads in different banks.
  struct SplitStage {
    alignas(Pack) T keys[kKeys][kSlices * kKeyDim + 32];
    alignas(Pack) T values[kKeys][kSlices * kDim + kPerPack];
  };
  struct LatentStage {
    alignas(Pack) T keys[kKeys][kSlices * kKeyDim + kPerPack];
  };
  using Stage = std::conditional_t<kLatent, LatentStage, SplitStage>;
  // Where only one stage fits, one block's copies overlap another block's products.
  static constexpr int kStages =
      Min<int>(tuning::kAttentionStages, kMaxSharedBytes / sizeof(Stage));

  struct NarrowShared {
    Stage stages[kStages];
    BlockExchange exchange;
  };
  struct WideShared : NarrowShared {
    // Each slice's share of each lane's scores.
    Pack scores[kSlices][kKeys / 8][kWarp];
  };
  using Shared = std::conditional_t<kWide, WideShared, NarrowShared>;

  struct Tile {
    LORAPLEX_DEVICE int Row(int query) const { return first_row + (first_query + query) / heads; }
    LORAPLEX_DEVICE int Head(int query) const { return first_head + (first_query + query) % heads; }
    LORAPLEX_DEVICE int Position(int query) const {
      return first_position + (first_query + query) / heads;
    }

    // Of the run, and of the query heads that read the KV head.
    int first_row;
    int first_position;
    int kv_head;
    int first_head;
    int heads;
    int first_query;
    int queries;
    // The positions that any of its queries sees.
    int begin;
    int end;
  };

  // A lane's share of two queries, g and g + 8 of its warp.
  struct State {
    Pack queries[2][kKeyDim / 32];
    int positions[2];
    float largest[2];
    float total[2];
    float sums[kDim / 8][4];
  };

  static LORAPLEX_DEVICE int Slice() { return kWide ? WarpIndex() : 0; }

  static LORAPLEX_DEVICE int64_t ValueDim(const PagedKv& kv) {
    return kLatent ? kv.shape.latent : kv.shape.head_dim;
  }

  // Latent keys are padded as values are. Two neighbours that are read together as keys then need
  // to lie four rows apart.
  static LORAPLEX_DEVICE int StageRow(int key) {
    return kLatent ? (key & ~7) | (key & 1) << 2 | (key >> 1 & 3) : key;
  }

  static LORAPLEX_DEVICE const T* ValueAt(const PagedKv& kv, const Stage& stage, int key,
                                          int column) {
    if constexpr (kLatent) {
      return &stage.keys[StageRow(key)]
                        [static_cast<int>(kv.shape.head_dim - kv.shape.latent) + column];
    } else {
      return &stage.values[key][column];
    }
  }

  static LORAPLEX_DEVICE Tile FindTile(const AttendArgs& args) {
    const HeadShape& shape = args.kv.shape;
    const RowRun run = RunAt(args, BlockIndex().y);
    const auto kv_heads = static_cast<int>(shape.kv_heads);
    Tile tile = {run.first_row, args.kv.positions[run.first_row], BlockIndex().x % kv_heads};
    const int64_t first = tile.kv_head * shape.group - shape.first_in_group;
    tile.first_head = static_cast<int>(Max<int64_t>(0, first));
    tile.heads = static_cast<int>(Min(shape.heads, first + shape.group)) - tile.first_head;
    // Late queries see the most keys, so they start first.
    tile.first_query = (GridSize().x - 1 - BlockIndex().x) / kv_heads * kQueries;
    tile.queries = Min(kQueries, run.num_rows * tile.heads - tile.first_query);
    if (tile.queries <= 0) return tile;
    tile.begin = FirstSeen(args, tile.Position(0));
    tile.end = tile.Position(tile.queries - 1) + 1;
    return tile;
  }

  // Slots that the tile does not see may hold NaN, which even a weight of 0 would spread.
  static LORAPLEX_DEVICE void StartStage(const PagedKv& kv, const Tile& tile, int block,
                                         int first_position, Stage& stage) {
    // The threads copy this many packs of a row side by side.
    constexpr int kPacks = kWide ? 8 : kDim / kPerPack, kKeysAtOnce = kThreads / kPacks;
    const auto dim = static_cast<int>(kv.shape.head_dim);
    const T* const keys =
        static_cast<const T*>(kv.blocks) + FirstCacheRow(kv, block, tile.kv_head) * dim;
    const T* const values = keys + kv.shape.kv_heads * kKeys * dim;
    LORAPLEX_UNROLL
    for (int first = 0; first < kSlices * kKeyDim; first += kPacks * kPerPack) {
      const int column = first + ThreadIndex() % kPacks * kPerPack;
      LORAPLEX_UNROLL
      for (int i = 0; i < kKeys / kKeysAtOnce; ++i) {
        const int key = i * kKeysAtOnce + ThreadIndex() / kPacks, position = first_position + key;
        const bool valid = column < dim && position >= tile.begin && position < tile.end;
        const int offset = valid ? key * dim + column : 0;
        CopyAsync(&stage.keys[StageRow(key)][column], keys + offset, valid);
        if constexpr (!kLatent) CopyAsync(&stage.values[key][column], values + offset, valid);
      }
    }
  }

  // What an operand of 1 from the cache stands for.
  static LORAPLEX_DEVICE float Unit() { return kCodes ? WidenedKvUnit() : 1; }

  static LORAPLEX_DEVICE Pack LoadKeys(const T* from) {
    if constexpr (kCodes) {
      return WidenKvCodes(Load<Words<2>>(from));
    } else {
      return Load<Pack>(from);
    }
  }

  // Adds the 16 values from `first_key` on. Codes are transposed in pairs of columns, so each two
  // of `sums` then hold the even and the odd ones of 16 columns.
  static LORAPLEX_DEVICE void AddValues(const PagedKv& kv, const Stage& stage, int first_key,
                                        const Pack& weights, float (&sums)[kDim / 8][4]) {
    LORAPLEX_UNROLL
    for (int n = 0; n < kDim / 8; n += 2 * kPerPack / 8) {
      const Pack v = LoadTransposed(ValueAt(kv, stage, first_key + Lane() % 16,
                                            Slice() * kDim + 8 * n + Lane() / 16 * kPerPack));
      LORAPLEX_UNROLL
      for (int i = 0; i < 2; ++i) {
        if constexpr (kCodes) {
          const Words<2> early = WidenAlternateKvCodes(v.word[2 * i]);
          const Words<2> late = WidenAlternateKvCodes(v.word[2 * i + 1]);
          Mma<Operand>(sums[n + 2 * i], weights, {{early.word[0], late.word[0]}});
          Mma<Operand>(sums[n + 2 * i + 1], weights, {{early.word[1], late.word[1]}});
        } else {
          Mma<Operand>(sums[n + i], weights, {{v.word[2 * i], v.word[2 * i + 1]}});
        }
      }
    }
  }

  // Turns scores into weights, and rescales what earlier keys gave.
  static LORAPLEX_DEVICE void Weigh(const AttendArgs& args, int first_position,
                                    float (&scores)[kKeys / 8][4], State& state) {
    float scale = args.scale * kLog2E * Unit();
    if (kMayCap && args.softcap > 0) {
      const float per_cap = args.scale * Unit() / args.softcap;
      LORAPLEX_UNROLL
      for (int i = 0; i < kKeys / 2; ++i)
        scores[i / 4][i % 4] = tanhf(scores[i / 4][i % 4] * per_cap);
      scale = args.softcap * kLog2E;
    }
    LORAPLEX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int last = state.positions[half], first = FirstSeen(args, last);
      float largest = state.largest[half];
      LORAPLEX_UNROLL
      for (int i = 0; i < kKeys / 4; ++i) {
        const int position = first_position + i / 2 * 8 + 2 * InQuad() + i % 2;
        float& score = scores[i / 2][2 * half + i % 2];
        score = position >= first && position <= last ? score * scale : -INFINITY;
        largest = fmaxf(largest, score);
      }
      largest = ReduceLanes<4>(largest, Larger());
      const float earlier = QuickExp2(state.largest[half] - largest);
      state.largest[half] = largest;
      state.total[half] *= earlier;
      LORAPLEX_UNROLL
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = QuickExp2(score - largest);
        state.total[half] += score;
      }
      LORAPLEX_UNROLL
      for (int i = 0; i < kDim / 4; ++i) state.sums[i / 2][2 * half + i % 2] *= earlier;
    }
  }

  // All warps add in the same order, and so agree on the weights.
  static LORAPLEX_DEVICE void SumSlices(Shared& shared, float (&scores)[kKeys / 8][4]) {
    LORAPLEX_UNROLL
    for (int n = 0; n < kKeys / 8; ++n) {
      Pack own;
      LORAPLEX_UNROLL
      for (int i = 0; i < 4; ++i) own.word[i] = BitsOf(scores[n][i]);
      shared.scores[Slice()][n][Lane()] = own;
    }
    SyncBlock();
    LORAPLEX_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      LORAPLEX_UNROLL
      for (int n = 0; n < kKeys / 8; ++n) {
        const Pack terms = shared.scores[slice][n][Lane()];
        LORAPLEX_UNROLL
        for (int i = 0; i < 4; ++i)
          scores[n][i] = (slice > 0 ? scores[n][i] : 0) + FloatOf(terms.word[i]);
      }
    }
  }

  static LORAPLEX_DEVICE void AttendToStage(const AttendArgs& args, const Stage& stage,
                                            int first_position, Shared& shared, State& state) {
    float scores[kKeys / 8][4] = {};
    LORAPLEX_UNROLL
    for (int i = 0; i < kKeyDim / 32; ++i) {
      const int column = Slice() * kKeyDim + 32 * i + 8 * InQuad();
      LORAPLEX_UNROLL
      for (int n = 0; n < kKeys / 8; ++n) {
        MultiplyPacks<Operand>(scores[n], state.queries[0][i], state.queries[1][i],
                               LoadKeys(&stage.keys[8 * n + StageRow(Quad())][column]));
      }
    }
    if constexpr (kWide) SumSlices(shared, scores);
    Weigh(args, first_position, scores, state);
    LORAPLEX_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      Pack weights;
      LORAPLEX_UNROLL
      for (int i = 0; i < 4; ++i) {
        weights.word[i] = RoundPair<Operand>(scores[2 * step + i / 2][i % 2 * 2],
                                             scores[2 * step + i / 2][i % 2 * 2 + 1]);
      }
      AddValues(args.kv, stage, 16 * step, weights, state.sums);
    }
  }

  static LORAPLEX_DEVICE int OwnQuery(int half) {
    return (kWide ? 0 : WarpIndex()) * kWarpQueries + 8 * half + Quad();
  }

  static LORAPLEX_DEVICE void LoadQueries(const AttendArgs& args, const Tile& tile, State& state) {
    const auto dim = static_cast<int>(args.kv.shape.head_dim);
    LORAPLEX_UNROLL
    for (int half = 0; half < 2; ++half) {
      // Queries past the last repeat it, and are not stored.
      const int query = Min(OwnQuery(half), tile.queries - 1);
      const auto* const from = Address<uint16_t>(args.qkv, tile.Row(query), tile.Head(query) * dim);
      LORAPLEX_UNROLL
      for (int i = 0; i < kKeyDim / 32; ++i) {
        const int column = Slice() * kKeyDim + 32 * i + 8 * InQuad();
        state.queries[half][i] = FetchWords<4>(from + column, dim - column);
      }
      if (kCodes && args.qkv.type == DType::kBFloat16) {
        LORAPLEX_UNROLL
        for (Pack& pack : state.queries[half]) {
          pack = Encode(Decode({pack, {}}, DType::kBFloat16), DType::kFloat16).low;
        }
      }
      state.positions[half] = tile.Position(query);
      // Finite, so that a stretch of unseen keys gives weights of 0 and not NaN.
      state.largest[half] = kLeastScore;
      // A sink counts once: in the first split, and in one of the lanes that share the total.
      if (kMaySink && args.sinks != nullptr && BlockIndex().z == 0) {
        const float sink = args.sinks[tile.Head(query)] * kLog2E;
        state.largest[half] = fmaxf(kLeastScore, sink);
        if (InQuad() == 0) state.total[half] = QuickExp2(sink - state.largest[half]);
      }
    }
  }

  static LORAPLEX_DEVICE int TileIndex() { return BlockIndex().y * GridSize().x + BlockIndex().x; }

  static LORAPLEX_DEVICE float* Partial(const Args& args, int split, int query) {
    return static_cast<float*>(args.attend.scratch) +
           ((int64_t{TileIndex()} * GridSize().z + split) * args.partial_queries + query) *
               (ValueDim(args.attend.kv) + kPartialTail);
  }

  static LORAPLEX_DEVICE uint32_t RoundOutputs(const Rows& out, float first, float second) {
    return kCodes && out.type == DType::kBFloat16 ? RoundPair<BFloat16>(first, second)
                                                  : RoundPair<Operand>(first, second);
  }

  static LORAPLEX_DEVICE void StoreSums(const Args& args, const Tile& tile, bool whole,
                                        const State& state) {
    const auto dim = static_cast<int>(ValueDim(args.attend.kv));
    LORAPLEX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float total = ReduceLanes<4>(state.total[half], Plus()), inverse = 1 / total;
      const int query = OwnQuery(half);
      if (query >= tile.queries) continue;
      auto* const out = Address<uint16_t>(args.attend.out, tile.Row(query), tile.Head(query) * dim);
      float* const partial = whole ? nullptr : Partial(args, BlockIndex().z, query);
      LORAPLEX_UNROLL
      for (int n = 0; n < kDim / 8; ++n) {
        const int column = Slice() * kDim +
                           (kCodes ? n / 2 * 16 + 4 * InQuad() + n % 2 * 2 : 8 * n + 2 * InQuad());
        const auto sum = [&](int i) {
          return Unit() * (kCodes ? state.sums[n / 2 * 2 + i][2 * half + n % 2]
                                  : state.sums[n][2 * half + i]);
        };
        const float first = sum(0), second = sum(1);
        if (column >= dim) continue;
        if (whole) {
          StoreWords(out + column, 2,
                     Words<1>{{RoundOutputs(args.attend.out, first * inverse, second * inverse)}});
        } else {
          Store(partial + column, Words<2>{{BitsOf(first), BitsOf(second)}});
        }
      }
      if (!whole && Slice() == 0 && InQuad() == 0) {
        Store(partial + dim, Words<2>{{BitsOf(state.largest[half]), BitsOf(total)}});
      }
    }
  }

  static LORAPLEX_DEVICE void MergeSplits(const Args& args, const Tile& tile, int splits) {
    constexpr int kBatch = 8;
    const auto dim = static_cast<int>(ValueDim(args.attend.kv));
    for (int item = ThreadIndex(); item < tile.queries * dim / kOctet; item += kThreads) {
      const int query = item * kOctet / dim, column = item * kOctet % dim;
      Octet sums = {};
      float largest = kLeastScore, total = 0;
      for (int first = 0; first < splits; first += kBatch) {
        RawOctet raw[kBatch];
        Words<2> tails[kBatch];
        LORAPLEX_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float* const partial = Partial(args, Min(first + i, splits - 1), query);
          raw[i] = {Load<Pack>(partial + column), Load<Pack>(partial + column + 4)};
          tails[i] = Load<Words<2>>(partial + dim);
        }
        LORAPLEX_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float score = first + i < splits ? FloatOf(tails[i].word[0]) : -INFINITY;
          const float now = fmaxf(largest, score);
          const float earlier = QuickExp2(largest - now), weight = QuickExp2(score - now);
          Scale(sums, earlier);
          Add(sums, Decode(raw[i]), weight);
          total = total * earlier + FloatOf(tails[i].word[1]) * weight;
          largest = now;
        }
      }
      Scale(sums, 1 / total);
      Write(args.attend.out, tile.Row(query), tile.Head(query) * dim + column, kOctet, sums);
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const AttendArgs& attend = args.attend;
    const Tile tile = FindTile(attend);
    if (tile.queries <= 0) return;
    const int blocks = Pieces(tile.end, kKeys) - tile.begin / kKeys;
    const int per_split = Max(args.least_split_blocks, Pieces(blocks, GridSize().z));
    const int count = Min(per_split, blocks - BlockIndex().z * per_split);
    if (count <= 0) return;
    const int first = tile.begin / kKeys + BlockIndex().z * per_split;
    const int32_t* const table = attend.kv.block_tables + attend.kv.first_blocks[tile.first_row];

    // The table is read a turn before it is needed.
    int block = table[first];
    State state = {};
    LoadQueries(attend, tile, state);
    // Turn i attends to KV block i, and then refills its stage.
    LORAPLEX_ROLLED
    for (int i = -kStages; i < count; ++i) {
      const int next = i + kStages, after = table[first + Min(next + 1, count - 1)];
      Stage& stage = shared.stages[next % kStages];
      if (i >= 0) {
        WaitForCopies<kStages - 1>();
        SyncBlock();
        AttendToStage(attend, stage, (first + i) * kKeys, shared, state);
        SyncBlock();
      }
      if (next < count) StartStage(attend.kv, tile, block, (first + next) * kKeys, stage);
      CommitCopies();
      block = after;
    }

    const int splits = Pieces(blocks, per_split);
    StoreSums(args, tile, splits == 1, state);
    if (splits > 1 && ArrivesLast(attend.counters + TileIndex(), splits, shared.exchange)) {
      MergeSplits(args, tile, splits);
    }
  }
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_TILE_H_
