#include <algorithm>
#include <type_traits>

#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/expand.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/rowwise.h"
#include "backends/kernels/cuda/weight_layout.h"

namespace loraplex::cuda {
namespace {

constexpr int kFinishThreads = 256;
// The outputs of the weight that one block takes. For a merged SwiGLU they are two slices: half
// from the gate, and the same half from the up projection.
constexpr int kBlockOutputs = kFinishThreads / kWarp * kExpandOutputs;

struct FinishArgs {
  LinearArgs linear;
  ShrinkPlan shrunk;
  int slices;
  int window;
  int tiles;  // For each window.
  int out_width;
  bool fused_norm;
};

// Adds the product's other splits to its first.
template <typename Count>
LORAPLEX_DEVICE void AddSplits(const Product& product, int row, int column, Count count,
                               RawOctet& sum) {
  constexpr int kBatch = 4;
  const auto add = [&](uint32_t& to, uint32_t bits) {
    to = product.values.type == DType::kInt32 ? to + bits : BitsOf(FloatOf(to) + FloatOf(bits));
  };
  const float* const first = Address<float>(product.values, row, column);
  LORAPLEX_ROLLED
  for (int split = 1; split < product.splits; split += kBatch) {
    RawOctet raw[kBatch];
    LORAPLEX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      raw[i] = split + i < product.splits ? Fetch(first + (split + i) * product.split_stride, count)
                                          : RawOctet{};
    }
    LORAPLEX_UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) {
      add(sum.low.word[i % 4], raw[i / 4].low.word[i % 4]);
      add(sum.high.word[i % 4], raw[i / 4].high.word[i % 4]);
    }
  }
}

template <typename Count>
LORAPLEX_DEVICE Octet ScaleIntegers(const LinearArgs& args, const WindowRow& row, int part,
                                    int column, Count count, const RawOctet& sums) {
  const Product& product = args.product;
  const float input_scale = product.input_scales[product.scales_part_stride != 0
                                                     ? part * product.scales_part_stride + row.row
                                                     : InputRow(args.pairs, row.row)];
  const int64_t output = int64_t{row.expert} * args.weight.shape.outputs() + column;
  const Pack offsets[] = {FetchWords<4>(args.weight.output_offsets + output, count),
                          FetchWords<4>(args.weight.output_offsets + output + 4, count - 4)};
  Octet y = Read(args.weight.output_scales + output, count);
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t sum = (i < 4 ? sums.low : sums.high).word[i % 4] - offsets[i / 4].word[i % 4];
    y.at[i] = static_cast<float>(static_cast<int32_t>(sum)) * (input_scale * y.at[i]);
  }
  return y;
}

// What comes before the activation, for outputs of a part from `first` on. `raw` is the product's.
template <typename Count>
LORAPLEX_DEVICE Octet Project(const LinearArgs& args, const WindowRow& row, int part, int first,
                              Count count, const RawOctet& raw, const float* deltas) {
  const int column = args.weight.shape.FirstOutput(part) + first;
  Octet y = {};
  if (row.expert >= 0) {
    y = args.product.values.type == DType::kInt32
            ? ScaleIntegers(args, row, part, column, count, raw)
            : Decode(raw, args.product.values.type);
  }
  if (row.source != nullptr) {
    if (HasMatrices(row)) Add(y, Decode({Load<Pack>(deltas), Load<Pack>(deltas + 4)}));
    if (row.record.gain != nullptr) Scale(y, Read(row.record.gain + first, count));
    for (const LoraRecord* record = &row.record; record != nullptr; record = record->next) {
      if (record->offset != nullptr) Add(y, Read(record->offset + first, count), record->strength);
    }
  }
  if (args.bias != nullptr) Add(y, Read(args.bias + column, count));
  return y;
}

LORAPLEX_DEVICE float Sigmoid(float x) { return QuickInverse(1 + QuickExp2(-kLog2E * x)); }

// Warps expand a window's runs into shared memory. Then all threads share the epilogue, however few
// rows a run has. `kRegular` promises that every octet is whole and aligned.
template <typename T, bool kRegular>
struct FinishKernel : Kernel {
  using Args = FinishArgs;
  static constexpr int kThreads = kFinishThreads;
  static constexpr int kMinBlocks = kRegular ? 3 : 2;
  // Spreads a warp's stores over the banks.
  static constexpr int kStride = kBlockOutputs + 4;

  struct Shared {
    alignas(Pack) float deltas[kMaxWindow][kStride];
    WindowRow rows[2][kMaxWindow];
    BlockExchange exchange;
  };

  // For row `i` of the window, and the octet `offset` outputs into the tile.
  static LORAPLEX_DEVICE void Epilogue(const Args& args, const Shared& shared, OutputTile tile,
                                       int i, int offset) {
    const LinearArgs& linear = args.linear;
    const WeightShape& shape = linear.weight.shape;
    const int first = tile.first + offset, left = shape.part_outputs[tile.part] - first;
    if (left <= 0) return;
    std::conditional_t<kRegular, Whole, int> count = {};
    if constexpr (!kRegular) count = left;
    const int row = shared.rows[0][i].row, column = shape.FirstOutput(tile.part) + first;
    const bool held = shared.rows[0][i].expert >= 0;
    const bool merged = args.slices == 2;

    RawOctet raw = {}, other = {}, residual = {};
    if (held) raw = Fetch(linear.product.values, row, column, count);
    if (merged) {
      if (held) other = Fetch(linear.product.values, row, shape.FirstOutput(1) + first, count);
    } else if (linear.activation == Activation::kSwiGlu) {
      other = Fetch(linear.gate, row, column, count);
    }
    if (held && linear.product.splits > 1) {
      AddSplits(linear.product, row, column, count, raw);
      if (merged) AddSplits(linear.product, row, shape.FirstOutput(1) + first, count, other);
    }
    if (linear.residual.data != nullptr) residual = Fetch(linear.residual, row, column, count);

    Octet y = {}, gate = {};
    LORAPLEX_ROLLED
    for (int slice = 0; slice < args.slices; ++slice) {
      gate = y;
      y = Project(linear, shared.rows[slice][i], tile.part + slice, first, count, raw,
                  &shared.deltas[i][slice * kBlockOutputs / 2 + offset]);
      raw = other;
    }
    if (linear.activation == Activation::kSwiGlu) {
      if (!merged) gate = Decode(other, linear.gate.type);
      LORAPLEX_UNROLL
      for (int j = 0; j < kOctet; ++j) y.at[j] *= gate.at[j] * Sigmoid(gate.at[j]);
    } else if (linear.activation == Activation::kSigmoid) {
      LORAPLEX_UNROLL
      for (float& value : y.at) value = Sigmoid(value);
    }
    Scale(y, linear.scale * (linear.row_scale != nullptr ? linear.row_scale[row] : 1));
    if (linear.residual.data != nullptr) Add(y, Decode(residual, linear.residual.type));
    Write(linear.out, row, column, count, y);
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const LinearArgs& linear = args.linear;
    const int width = args.slices == 2 ? kBlockOutputs / 2 : kBlockOutputs,
              index = BlockIndex().x % args.tiles;
    const OutputTile tile = args.slices == 2 ? OutputTile{0, index * width}
                                             : FindTile(linear.weight.shape, index, kBlockOutputs);
    const int place = BlockIndex().x / args.tiles * args.window;
    const int count = Min(args.window, linear.rows - place);
    if (WarpIndex() < args.slices && Lane() < count) {
      shared.rows[WarpIndex()][Lane()] =
          FindRow(linear, args.shrunk, place + Lane(), tile.part + WarpIndex());
    }
    SyncBlock();

    if (linear.lora.table != nullptr) {
      const int own = WarpIndex() * kExpandOutputs, first = tile.first + (own & (width - 1));
      const int outputs = linear.weight.shape.part_outputs[tile.part];
      const WindowRow* const rows = shared.rows[own >= width];
      ForEachRun(rows, first < outputs ? count : 0, [&](int start, int length) {
        LORAPLEX_ROLLED
        for (int i = start; i < start + length; i += kExpandRows) {
          ExpandRows<T>(rows + i, Min(kExpandRows, start + length - i), args.shrunk.splits, first,
                        outputs, &shared.deltas[i][own], kStride);
        }
      });
      SyncBlock();
    }

    const int octet = ThreadIndex() * kOctet,
              step = kThreads * kOctet / kBlockOutputs * args.slices;
    LORAPLEX_ROLLED
    for (int i = octet * args.slices / kBlockOutputs; i < count; i += step) {
      Epilogue(args, shared, tile, i, octet & (width - 1));
    }

    if (!args.fused_norm || !ArrivesLast(linear.counters, GridSize().x, shared.exchange)) return;
    for (int row = 0; row < linear.rows; ++row) {
      Normalize<kThreads>(linear.out, row, 0, args.out_width, linear.norm, shared.exchange);
    }
  }
};

bool IsRegular(const LinearArgs& args) {
  // Absent arrays pass.
  const auto aligned = [](const Rows& rows) {
    return reinterpret_cast<uintptr_t>(rows.data) % sizeof(Pack) == 0 && rows.stride % kOctet == 0;
  };
  const int32_t* const widths = args.weight.shape.part_outputs;
  return std::all_of(widths, widths + kMaxParts, [](int width) { return width % kOctet == 0; }) &&
         aligned(args.product.values) && args.product.split_stride % kOctet == 0 &&
         aligned(args.gate) && aligned(args.residual) && aligned(args.out) &&
         reinterpret_cast<uintptr_t>(args.bias) % sizeof(Pack) == 0;
}

}  // namespace

LaunchStatus Finish(const LinearArgs& args, Stream stream) {
  if (args.rows == 0) return {};
  const WeightShape& shape = args.weight.shape;
  const bool merged = args.activation == Activation::kSwiGlu && args.gate.data == nullptr;
  if (merged && (shape.parts != 2 || shape.part_outputs[0] != shape.part_outputs[1])) {
    return {"Finish: SwiGLU needs a gate, or two parts of one width"};
  }
  if (args.product.splits > 1 && ElementBytes(args.product.values.type) != 4) {
    return {"Finish: a product in splits must be float32 or int32"};
  }
  const bool norm = args.norm.weight != nullptr;
  FinishArgs own{.linear = args,
                 .shrunk = PlanShrink(args),
                 .slices = merged ? 2 : 1,
                 .out_width = merged ? shape.part_outputs[0] : shape.outputs(),
                 .fused_norm = norm && args.rows <= tuning::kMostFusedNormRows};
  own.tiles = TilesBefore(shape, merged ? 1 : shape.parts, kBlockOutputs / own.slices);
  own.window = WindowRows(args, 1, own.tiles, tuning::kFinishBlocks);
  const LaunchStatus status = WithFloatType(args.weight.type, [&](auto element) {
    using T = decltype(element);
    const Dim grid{Pieces(args.rows, own.window) * own.tiles};
    // float32 is for checking, and not worth a second kernel.
    return IsRegular(args) ? Launch<FinishKernel<T, sizeof(T) == 2>>(grid, own, stream)
                           : Launch<FinishKernel<T, false>>(grid, own, stream);
  });
  if (!status.ok() || !norm || own.fused_norm) return status;
  return RmsNorm({.rows = args.rows, .width = own.out_width, .x = args.out, .norm = args.norm},
                 stream);
}

}  // namespace loraplex::cuda
