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

// What a stage of the pipeline holds of each row of the weight.
inline constexpr int kStageRowBytes = 64;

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
// tensor cores' 16-row operand, so that few rows waste little. T is the type of the inputs, and
// `kBits` is the size of a weight-only code, or 0 if the weight is of type T as well.
template <typename T, int kBits, int kRows, bool kFloat4 = false>
struct TileKernel : Kernel {
  using Args = TileArgs;
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
  using Group = std::conditional_t<kFloat4, Float4Tile, GroupTile>;

  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = kRows == kShortTile ? 4 : kBits == 0 && sizeof(T) < 4 ? 3 : 2;
  static constexpr int kOutputs = GroupTile::kOutputs;
  static constexpr int kRowTiles = kRows / 8;
  static constexpr int kStageInputs = 8 * kStageRowBytes / (kBits > 0 ? kBits : 8 * sizeof(T));
  static constexpr int kChunks = kBits > 0 ? kStageInputs / kChunk : 1;
  static constexpr int kInputBytes = kStageInputs * sizeof(T);
  // Both put the rows that one load reads in different banks.
  static constexpr int kWeightStride = kStageRowBytes + 4 * kBits;
  static constexpr int kInputStride = kInputBytes | 64;

  struct PlainStage {
    alignas(Pack) std::byte weights[kOutputs][kWeightStride];
    alignas(Pack) std::byte inputs[kRows][kInputStride];
  };
  struct CodedStage : PlainStage {
    alignas(Pack) Group groups[kChunks];
  };
  using Stage = std::conditional_t<kBits == 0, PlainStage, CodedStage>;
  static constexpr int kStages =
      Max(2, Min<int>(tuning::kMostMultiplyStages, tuning::kMultiplySharedBytes / sizeof(Stage)));

  struct Shared {
    Stage stages[kStages];
    const std::byte* inputs[kRows];
    int32_t rows[kRows];
  };

  // The block's share of the weight.
  struct Source {
    const std::byte* weights;
    const Group* groups;
    int row_bytes;
    int outputs;
    int rows;
  };

  // Quad g of a warp has outputs 4g to 4g + 3 of the warp's 32, so that it stores them together.
  // Output 4g + j is kept in row 8j + g.
  static LORAPLEX_DEVICE int StageRow(int output) {
    return (output & ~31) | (output & 3) << 3 | (output >> 2 & 7);
  }

  static LORAPLEX_DEVICE void StartStage(const Args& args, const Source& source, int index,
                                         const Shared& shared, Stage& stage) {
    LORAPLEX_UNROLL
    for (int i = 0; i < kOutputs * 4 / kThreads; ++i) {
      const int output = i * kThreads / 4 + (ThreadIndex() >> 2), at = (ThreadIndex() & 3) * 16;
      const int from = index * kStageRowBytes + at;
      const bool valid = output < source.outputs && from < source.row_bytes;
      CopyAsync(&stage.weights[StageRow(output)][at],
                source.weights + (valid ? output * source.row_bytes + from : 0), valid);
    }
    constexpr int kPacksInRow = kInputBytes / 16;
    constexpr int kRowsAtOnce = kThreads / kPacksInRow;
    const int at = (ThreadIndex() & (kPacksInRow - 1)) * 16, from = index * kInputBytes + at;
    const bool valid = from < args.input_bytes;
    LORAPLEX_UNROLL
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      // Rows past the last hold anything, and reach only sums that are not stored.
      const int row = i + ThreadIndex() / kPacksInRow;
      if (row < source.rows)
        CopyAsync(&stage.inputs[row][at], shared.inputs[row] + (valid ? from : 0), valid);
    }
    if constexpr (kBits > 0) {
      constexpr int kPacksInGroup = sizeof(Group) / 16;
      const int shift = args.weight.group_shift, first = index * kStageInputs >> shift;
      const int count = Min(Max(1, kStageInputs >> shift), GroupsInRow(args.weight) - first);
      LORAPLEX_UNROLL
      for (int i = 0; i < kChunks * kPacksInGroup; i += kThreads) {
        const int pack = i + ThreadIndex();
        if (pack >= count * kPacksInGroup) break;
        CopyAsync(reinterpret_cast<Pack*>(stage.groups) + pack,
                  reinterpret_cast<const Pack*>(source.groups + first) + pack, true);
      }
    }
  }

  // sums[m][n] is for outputs 4g + 2m and 4g + 2m + 1, and the n-th tile of rows.
  using Sums = Sum[2][kRowTiles][4];

  static LORAPLEX_DEVICE const std::byte* OwnWeights(const Stage& stage, int j) {
    return stage.weights[WarpIndex() * 32 + 8 * j + Quad()];
  }

  static LORAPLEX_DEVICE void MultiplyPlain(const Stage& stage, int rows, Sums& sums) {
    Pack weights[4], x[kRowTiles];
    LORAPLEX_UNROLL
    for (int j = 0; j < 4; ++j) weights[j] = Load<Pack>(OwnWeights(stage, j) + 16 * InQuad());
    LORAPLEX_UNROLL
    for (int n = 0; n < kRowTiles; ++n)
      x[n] = Load<Pack>(&stage.inputs[8 * n + Quad()][16 * InQuad()]);
    LORAPLEX_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      if (n == kRowTiles / 2 && 8 * n >= rows) break;
      MultiplyPacks<T>(sums[0][n], weights[0], weights[1], x[n]);
      MultiplyPacks<T>(sums[1][n], weights[2], weights[3], x[n]);
    }
  }

  // Decodes eight places of the lane's four outputs, which start at `output`. Returns their scales.
  static LORAPLEX_DEVICE Pack DecodeWeights(const Args& args, const Stage& stage,
                                            const Group& group, int output, int place,
                                            RawOctet (&weights)[4]) {
    const auto codes = [&](int j) {
      return Load<Codes<kBits>>(OwnWeights(stage, j) + place * kBits / 8);
    };
    Pack scales;
    if constexpr (kFloat4) {
      const auto narrow = Load<Words<2>>(&group.scales[output]);
      LORAPLEX_UNROLL
      for (int j = 0; j < 4; ++j) {
        scales.word[j] = BitsOf(Widen<BFloat16>(narrow, j));
        weights[j] = Float4As<T>(codes(j));
      }
    } else {
      scales = Load<Pack>(&group.scales[output]);
      const auto zeros = Load<uint32_t>(&group.zeros[output]);
      LORAPLEX_UNROLL
      for (int j = 0; j < 4; ++j) {
        weights[j] = CodesAs<T, kBits>(codes(j), zeros >> (8 * j) & 0xff,
                                       args.weight.coding == Coding::kFloat8);
      }
    }
    return scales;
  }

  static LORAPLEX_DEVICE void MultiplyChunk(const Args& args, const Stage& stage, int chunk,
                                            int rows, Sums& sums) {
    const Group& group = stage.groups[chunk * kChunk >> args.weight.group_shift];
    const int output = WarpIndex() * 32 + 4 * Quad(), place = chunk * kChunk + kOctet * InQuad();
    RawOctet weights[4];
    const Pack scales = DecodeWeights(args, stage, group, output, place, weights);
    LORAPLEX_UNROLL
    for (int n = 0; n < kRowTiles; ++n) {
      if (n == kRowTiles / 2 && 8 * n >= rows) break;
      const std::byte* const x = &stage.inputs[8 * n + Quad()][place * sizeof(T)];
      const Pack low = Load<Pack>(x);
      LORAPLEX_UNROLL
      for (int m = 0; m < 2; ++m) {
        float unscaled[4] = {};
        MultiplyPacks<T>(unscaled, weights[2 * m].low, weights[2 * m + 1].low, low);
        if constexpr (std::is_same_v<T, float>) {
          MultiplyPacks<T>(unscaled, weights[2 * m].high, weights[2 * m + 1].high,
                           Load<Pack>(x + 16));
        }
        LORAPLEX_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums[m][n][i] += unscaled[i] * FloatOf(scales.word[2 * m + i / 2]);
        }
      }
    }
  }

  static LORAPLEX_DEVICE void MultiplyStage(const Args& args, const Stage& stage, int index,
                                            int rows, Sums& sums) {
    if constexpr (kBits == 0) {
      MultiplyPlain(stage, rows, sums);
    } else {
      const int chunks = (args.weight.depth - index * kStageInputs) / kChunk;
      if (kRows == kShortTile && sizeof(T) == 2 && chunks >= kChunks) {
        // Decode is bound by these instructions, so one chunk's overlap the next's.
        LORAPLEX_UNROLL
        for (int chunk = 0; chunk < kChunks; ++chunk) MultiplyChunk(args, stage, chunk, rows, sums);
      } else {
        LORAPLEX_ROLLED
        for (int chunk = 0; chunk < Min(chunks, kChunks); ++chunk) {
          MultiplyChunk(args, stage, chunk, rows, sums);
        }
      }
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
      if constexpr (sizeof(T) == 2 && kBits == 0) {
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
    const int y = BlockIndex().y;
    const RowTile rows = args.pairs.experts != nullptr
                             ? PairTiles(args.pairs)[y]
                             : RowTile{0, y * kRows, Min(kRows, args.rows - y * kRows)};
    if (rows.count == 0) return;
    const OutputTile tile = FindTile(shape, BlockIndex().x, kOutputs);
    if (ThreadIndex() < rows.count) {
      const int row = RowAt(args.pairs, args.rows, shape.experts, rows.first + ThreadIndex());
      shared.rows[ThreadIndex()] = row;
      shared.inputs[ThreadIndex()] =
          args.inputs + tile.part * args.part_bytes +
          (args.part_bytes != 0 ? row : InputRow(args.pairs, row)) * args.stride_bytes;
    }
    const int first_column = shape.FirstOutput(tile.part) + tile.first;
    const Source source{
        .weights = static_cast<const std::byte*>(weight.values) +
                   (int64_t{rows.expert} * shape.outputs() + first_column) * RowBytes(weight),
        .groups = kBits > 0 ? GroupsOf<Group>(weight, rows.expert, tile.part, tile.first) : nullptr,
        .row_bytes = static_cast<int>(RowBytes(weight)),
        .outputs = shape.part_outputs[tile.part] - tile.first,
        .rows = rows.count};
    const int begin = BlockIndex().z * args.stages_per_split;
    const int count = Min(args.stages_per_split, Pieces(source.row_bytes, kStageRowBytes) - begin);
    SyncBlock();

    Sums sums = {};
    // Turn i multiplies stage i, and starts the one that takes the place of stage i - 1.
    LORAPLEX_ROLLED
    for (int i = 1 - kStages; i < count; ++i) {
      if (i >= 0) {
        WaitForCopies<kStages - 2>();
        SyncBlock();
      }
      const int next = i + kStages - 1;
      if (next < count)
        StartStage(args, source, begin + next, shared, shared.stages[next % kStages]);
      CommitCopies();
      if (i >= 0) MultiplyStage(args, shared.stages[i % kStages], begin + i, rows.count, sums);
    }
    StoreSums(args, source, shared, first_column, sums);
  }
};

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_MULTIPLY_TILE_H_
