// The one tile loop of dense and grouped products, for every coding.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_MULTIPLY_TILE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_MULTIPLY_TILE_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/kernels/cuda/codes.h"
#include "backends/kernels/cuda/sorted_pairs.h"
#include "backends/kernels/cuda/tensor_cores.h"

namespace loraplex::cuda {

// What a stage of the pipeline holds of each row of the weight. Codes stand for many inputs, which
// a tall tile has little room for.
constexpr int StageRowBytes(Coding coding, DType type, int tile_rows) {
  return IsWeightOnly(coding) && (tile_rows == kTallTile || type == DType::kFloat32) ? 64 : 128;
}

// Rows of shared memory, of which a quad reads `kQuadBytes` at once. Their packs trade places, so
// that the rows which one load reads lie in different banks.
template <int kRows, int kRowBytes, int kQuadBytes>
struct SwizzledRows {
  static constexpr int kPacks = kRowBytes / 16;

  static LORAPLEX_DEVICE int Offset(int row, int at) {
    constexpr int kRowsInLine = Max(1, 128 / kRowBytes);
    return row * kRowBytes + (at ^ (row / kRowsInLine * kQuadBytes & (Min(kRowBytes, 128) - 1)));
  }
  LORAPLEX_DEVICE std::byte* At(int row, int at) { return bytes + Offset(row, at); }
  LORAPLEX_DEVICE const std::byte* At(int row, int at) const { return bytes + Offset(row, at); }

  alignas(Pack) std::byte bytes[kRows * kRowBytes];
};

struct TileArgs {
  DeviceWeight weight;
  int rows;
  Pairs pairs;
  // Rows of inputs, which start at multiples of 16 bytes. If `part_bytes` is not 0, each part has
  // its own for each row of the output.
  const std::byte* inputs;
  int64_t stride_bytes;
  int64_t part_bytes;
  int input_bytes;  // A multiple of 16.
  int stages_per_split;
  Product product;
};

// A block multiplies `kRows` rows by 128 outputs, over one split of the inputs. The weight is the
// tensor cores' 16-row operand, so that few rows waste little. T is the type of the inputs.
template <typename T, Coding kCoding, int kRows>
struct TileKernel : Kernel {
  using Args = TileArgs;
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

  static constexpr int kThreads = 128;
  static constexpr bool kCoded = IsWeightOnly(kCoding);
  static constexpr int kMinBlocks = kRows == kShortTile ? 4 : sizeof(T) < 4 ? 3 : 2;
  static constexpr NextStarts kNextStarts = NextStarts::kAfterWait;
  static constexpr bool kWaitsItself = true;

  static constexpr int kOutputs = GroupTile::kOutputs;
  static constexpr int kRowTiles = kRows / 8;
  static constexpr int kBits = kCoded ? CodeBits(kCoding) : 8 * sizeof(T);
  static constexpr int kRowBytes = StageRowBytes(kCoding, kTypeOf<T>, kRows);
  static constexpr int kStageInputs = 8 * kRowBytes / kBits;
  static constexpr int kChunks = kStageInputs / kChunk;
  static constexpr int kInputBytes = kStageInputs * sizeof(T);

  struct PlainStage {
    SwizzledRows<kOutputs, kRowBytes, kCoded ? 4 * kBits : 16> weights;
    SwizzledRows<kRows, kInputBytes, kCoded ? 64 : 16> inputs;
  };
  struct CodedStage : PlainStage {
    alignas(Pack) GroupTile groups[kChunks];
  };
  using Stage = std::conditional_t<kCoded, CodedStage, PlainStage>;
  static constexpr int kStages = Max<int>(2, tuning::kMultiplySharedBytes / sizeof(Stage));

  struct Shared {
    Stage stages[kStages];
    int32_t rows[kRows];
    int32_t input_rows[kRows];
  };

  // The block's share of the weight.
  struct Source {
    const std::byte* weights;
    const GroupTile* groups;
    const std::byte* inputs;
    int row_bytes;
    int outputs;
    int rows;
  };

  // Quad g of a warp has outputs 4g to 4g + 3 of the warp's 32, so that it stores them together.
  // Output 4g + j is kept in row 8j + g.
  static LORAPLEX_DEVICE int StageRow(int output) {
    return (output & ~31) | (output & 3) << 3 | (output >> 2 & 7);
  }

  // Outputs past the last repeat it, and are not stored.
  static LORAPLEX_DEVICE void StartWeights(const Args& args, const Source& source, int index,
                                           Stage& stage) {
    constexpr int kPacks = kRowBytes / 16;
    const int at = ThreadIndex() % kPacks * 16, from = index * kRowBytes + at;
    const bool valid = from < source.row_bytes;
    const std::byte* const first = source.weights + (valid ? from : 0);
    LORAPLEX_UNROLL
    for (int i = 0; i < kOutputs; i += kThreads / kPacks) {
      const int output = i + ThreadIndex() / kPacks;
      CopyAsync(stage.weights.At(StageRow(output), at),
                first + Min(output, source.outputs - 1) * source.row_bytes, valid);
    }
    if constexpr (kCoded) {
      constexpr int kPacksInGroup = sizeof(GroupTile) / 16;
      const int shift = args.weight.group_shift, group = index * kStageInputs >> shift;
      const int count = Min(Max(1, kStageInputs >> shift), GroupsInRow(args.weight) - group);
      LORAPLEX_ROLLED
      for (int pack = ThreadIndex(); pack < count * kPacksInGroup; pack += kThreads) {
        CopyAsync(reinterpret_cast<Pack*>(stage.groups) + pack,
                  reinterpret_cast<const Pack*>(source.groups + group) + pack, true);
      }
    }
  }

  // Rows past the last hold anything, and reach only sums that are not stored.
  static LORAPLEX_DEVICE void StartInputs(const Args& args, const Source& source, int index,
                                          const Shared& shared, Stage& stage) {
    constexpr int kPacks = kInputBytes / 16;
    const int at = ThreadIndex() % kPacks * 16, from = index * kInputBytes + at;
    const bool valid = from < args.input_bytes;
    const std::byte* const first = source.inputs + (valid ? from : 0);
    LORAPLEX_UNROLL
    for (int i = 0; i < kRows; i += kThreads / kPacks) {
      const int row = i + ThreadIndex() / kPacks;
      if (row >= source.rows) break;
      CopyAsync(stage.inputs.At(row, at), first + shared.input_rows[row] * args.stride_bytes,
                valid);
    }
  }

  // sums[m][n] is for outputs 4g + 2m and 4g + 2m + 1, and the n-th tile of rows.
  using Sums = Sum[2][kRowTiles][4];

  // This and the next take the first `kTiles` tiles of rows.
  template <int kTiles>
  static LORAPLEX_DEVICE void MultiplyPlain(const Stage& stage, Sums& sums) {
    LORAPLEX_UNROLL
    for (int first = 0; first < kRowBytes; first += 64) {
      Pack weights[2][2];
      LORAPLEX_UNROLL
      for (int i = 0; i < 4; ++i) {
        weights[i / 2][i % 2] = LoadMatrices(stage.weights.At(
            WarpIndex() * 32 + i / 2 * 16 + Lane() % 16, first + i % 2 * 32 + Lane() / 16 * 16));
      }
      LORAPLEX_UNROLL
      for (int n = 0; n < kTiles; ++n) {
        const Pack x = LoadMatrices(stage.inputs.At(8 * n + Lane() % 8, first + Lane() / 8 * 16));
        LORAPLEX_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int m = i % 2, half = i / 2;
          MultiplyTile<T>(sums[m][n], weights[m][half], {{x.word[2 * half], x.word[2 * half + 1]}});
        }
      }
    }
  }

  // The `kSpan` chunks from number `chunk` on must lie in one group.
  template <int kTiles, int kSpan>
  static LORAPLEX_DEVICE void MultiplyCodes(const Args& args, const Stage& stage, int chunk,
                                            Sums& sums) {
    const GroupTile& group = stage.groups[chunk * kChunk >> args.weight.group_shift];
    const int output = WarpIndex() * 32 + 4 * Quad(), place = chunk * kChunk + kOctet * InQuad();
    const Pack scales = Load<Pack>(&group.scales[output]);
    const auto zeros = Load<uint32_t>(&group.zeros[output]);
    RawOctet weights[kSpan][4];
    LORAPLEX_UNROLL
    for (int j = 0; j < 4; ++j) {
      const uint32_t zero = ZeroPoint<T, kCoding>(zeros >> (8 * j) & 0xff);
      LORAPLEX_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        const std::byte* const codes =
            stage.weights.At(WarpIndex() * 32 + 8 * j + Quad(), (place + i * kChunk) * kBits / 8);
        weights[i][j] = CodesAs<T, kCoding>(Load<Codes<kBits>>(codes), zero);
      }
    }
    LORAPLEX_UNROLL
    for (int n = 0; n < kTiles; ++n) {
      float unscaled[2][4] = {};
      LORAPLEX_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        const std::byte* const x =
            stage.inputs.At(8 * n + Quad(), (place + i * kChunk) * sizeof(T));
        const Pack low = Load<Pack>(x);
        LORAPLEX_UNROLL
        for (int m = 0; m < 2; ++m) {
          const RawOctet &upper = weights[i][2 * m], &lower = weights[i][2 * m + 1];
          MultiplyPacks<T>(unscaled[m], upper.low, lower.low, low);
          if constexpr (std::is_same_v<T, float>) {
            MultiplyPacks<T>(unscaled[m], upper.high, lower.high, Load<Pack>(x + 16));
          }
        }
      }
      LORAPLEX_UNROLL
      for (int i = 0; i < 8; ++i) {
        sums[i / 4][n][i % 4] =
            fmaf(unscaled[i / 4][i % 4], FloatOf(scales.word[i / 2]), sums[i / 4][n][i % 4]);
      }
    }
  }

  // A whole stage without a branch, so that one chunk's decoding overlaps another's products.
  template <int kTiles>
  static LORAPLEX_DEVICE void MultiplyWhole(const Args& args, const Stage& stage, Sums& sums) {
    if constexpr (kCoded) {
      LORAPLEX_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += 2)
        MultiplyCodes<kTiles, 2>(args, stage, chunk, sums);
    } else {
      MultiplyPlain<kTiles>(stage, sums);
    }
  }

  static LORAPLEX_DEVICE void MultiplyStage(const Args& args, const Stage& stage, int index,
                                            int rows, Sums& sums) {
    if constexpr (kCoded) {
      const int chunks = Min(kChunks, (args.weight.depth - index * kStageInputs) / kChunk);
      if (sizeof(T) == 4 || chunks < kChunks || args.weight.group_shift == kChunkShift) {
        LORAPLEX_ROLLED
        for (int chunk = 0; chunk < chunks; ++chunk)
          MultiplyCodes<kRowTiles, 1>(args, stage, chunk, sums);
        return;
      }
    }
    if (sizeof(T) < 4 && rows <= kRows / 2) {
      MultiplyWhole<kRowTiles / 2>(args, stage, sums);
    } else {
      MultiplyWhole<kRowTiles>(args, stage, sums);
    }
  }

  static LORAPLEX_DEVICE void StoreSums(const Args& args, const Source& source,
                                        const Shared& shared, int first_column, const Sums& sums) {
    const Rows& out = args.product.values;
    const int output = WarpIndex() * 32 + 4 * Quad(), count = source.outputs - output;
    const int64_t column = BlockIndex().z * args.product.split_stride + first_column + output;
    LORAPLEX_UNROLL
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int n = i / 2, row = 8 * n + 2 * InQuad() + i % 2;
      if (row >= source.rows) continue;
      const Sum four[] = {sums[0][n][i % 2], sums[0][n][2 + i % 2], sums[1][n][i % 2],
                          sums[1][n][2 + i % 2]};
      if constexpr (sizeof(T) == 2) {
        if (out.type != DType::kFloat32) {
          StoreWords(Address<T>(out, shared.rows[row], column), count,
                     Words<2>{{RoundPair<T>(four[0], four[1]), RoundPair<T>(four[2], four[3])}});
          continue;
        }
      }
      Pack bits;
      LORAPLEX_UNROLL
      for (int j = 0; j < 4; ++j) {
        if constexpr (std::is_same_v<Sum, float>) {
          bits.word[j] = BitsOf(four[j]);
        } else {
          bits.word[j] = four[j];
        }
      }
      StoreWords(Address<Sum>(out, shared.rows[row], column), count, bits);
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const DeviceWeight& weight = args.weight;
    const WeightShape& shape = weight.shape;
    // Which weights a tile of pairs needs is the work of earlier kernels.
    const bool routed = args.pairs.experts != nullptr;
    if (routed) WaitForEarlierKernels<TileKernel>();
    const int y = BlockIndex().y;
    const RowTile rows = routed ? PairTiles(args.pairs)[y]
                                : RowTile{0, y * kRows, Min(kRows, args.rows - y * kRows)};
    if (rows.count == 0) return;
    const OutputTile tile = FindTile(shape, BlockIndex().x, kOutputs);
    const int first_column = shape.FirstOutput(tile.part) + tile.first;
    const Source source{
        .weights = static_cast<const std::byte*>(weight.values) +
                   (int64_t{rows.expert} * shape.outputs() + first_column) * RowBytes(weight),
        .groups = kCoded
                      ? weight.groups + FirstGroupTile(weight, rows.expert, tile.part, tile.first)
                      : nullptr,
        .inputs = args.inputs + tile.part * args.part_bytes,
        .row_bytes = static_cast<int>(RowBytes(weight)),
        .outputs = shape.part_outputs[tile.part] - tile.first,
        .rows = rows.count};
    const int begin = BlockIndex().z * args.stages_per_split;
    const int count = Min(args.stages_per_split, Pieces(source.row_bytes, kRowBytes) - begin);

    // The weights of all stages are on their way while the kernel before makes the inputs. They
    // belong to the first group of copies.
    LORAPLEX_ROLLED
    for (int i = 0; i < Min(count, kStages); ++i)
      StartWeights(args, source, begin + i, shared.stages[i]);
    if (ThreadIndex() < rows.count) {
      const int row = RowAt(args.pairs, args.rows, shape.experts, rows.first + ThreadIndex());
      shared.rows[ThreadIndex()] = row;
      shared.input_rows[ThreadIndex()] = args.part_bytes != 0 ? row : InputRow(args.pairs, row);
    }
    SyncBlock();
    if (!routed) WaitForEarlierKernels<TileKernel>();

    Sums sums = {};
    // Turn i multiplies stage i, and starts the one that takes the place of stage i - 1.
    LORAPLEX_ROLLED
    for (int i = 1 - kStages; i < count; ++i) {
      if (i >= 0) {
        WaitForCopies<kStages - 2>();
        SyncBlock();
      }
      if (const int next = i + kStages - 1; next < count) {
        Stage& stage = shared.stages[next % kStages];
        if (next >= kStages) StartWeights(args, source, begin + next, stage);
        StartInputs(args, source, begin + next, shared, stage);
      }
      CommitCopies();
      if (i >= 0) MultiplyStage(args, shared.stages[i % kStages], begin + i, rows.count, sums);
    }
    StoreSums(args, source, shared, first_column, sums);
  }
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_MULTIPLY_TILE_H_
