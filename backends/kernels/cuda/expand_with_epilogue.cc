#include <algorithm>
#include <type_traits>

#include "backends/kernels/cuda/activations.h"
#include "backends/kernels/cuda/cooperate.h"
#include "backends/kernels/cuda/expand.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/rowwise.h"
#include "backends/kernels/cuda/weight_layout.h"

namespace loraplex::cuda {
namespace {

constexpr int kExpandWarps = tuning::kExpandWarps;

struct ExpandWithEpilogueArgs {
  LinearArgs linear;
  ShrinkPlan shrunk;
  // A warp's rows, and the log of how many such windows a block has.
  int window;
  int stack_shift;
  // For each part, how many warps take those before it.
  int first_warps[kMaxParts];
  int out_width;
  bool fused_norm;
};

// What a kernel may assume, each on top of the last.
enum class Form {
  kAny,
  // Every warp's outputs are whole and aligned.
  kWhole,
  // All rows have the weight's type, the product has one split, and the epilogue is one of a plain
  // decoder's: a merged gate, or scales and the residual.
  kLean,
  // There are no adapters.
  kBase,
};

// What a kernel has code for, besides what its form needs.
enum class Extra {
  kNone,
  // The lean forms do not ask which gated activation they have. With this it is GeGLU.
  kLeanGelu,
  // The other forms get a bias for each expert, and kClampedSwiGlu.
  kExpertBiasAndClamp,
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
LORAPLEX_DEVICE Octet ScaleIntegers(const LinearArgs& args, int row, int part, int column,
                                    Count count, const RawOctet& sums) {
  const Product& product = args.product;
  const float input_scale =
      product.input_scales[product.scales_part_stride != 0 ? part * product.scales_part_stride + row
                                                           : InputRow(args.pairs, row)];
  const WeightShape& shape = args.weight.shape;
  const int64_t output =
      int64_t{HeldExpert(args.pairs, shape.experts, row)} * shape.outputs() + column;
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

// The same for a dense product of float8 codes, whose weight has one group.
template <typename Count>
LORAPLEX_DEVICE Octet ScaleFloat8(const LinearArgs& args, int row, int part, int column,
                                  Count count, const RawOctet& sums) {
  const int first = column - args.weight.shape.FirstOutput(part);
  const GroupTile& group = *GroupsOf(args.weight, 0, part, first);
  Octet y = Read(group.scales + first % GroupTile::kOutputs, count);
  Scale(y, args.product.input_scales[row]);
  Scale(y, Decode(sums, args.product.values.type));
  return y;
}

// A chain's gain and offsets, for outputs of its part from `first` on.
template <typename Count>
LORAPLEX_DEVICE void Adjust(const LoraRecord* record, int first, Count count, Octet& y) {
  if (record != nullptr && record->gain != nullptr) Scale(y, Read(record->gain + first, count));
  LORAPLEX_ROLLED
  for (; record != nullptr; record = record->next) {
    if (record->offset != nullptr) Add(y, Read(record->offset + first, count), record->strength);
  }
}

// Unlike fminf and fmaxf, Min and Max keep a first argument that is NaN.
LORAPLEX_DEVICE float ClampedSwiGlu(float gate, float up) {
  gate = Min(gate, kClampedGluLimit);
  up = Max(Min(up, kClampedGluLimit), -kClampedGluLimit);
  return gate * Sigmoid(kClampedGluSlope * gate) * (up + 1);
}

// A lane takes an octet of two rows, in registers from the product to the result. With two slices,
// they are the same outputs of a merged gate and up projection.
//
// A warp moves a few kilobytes, which leaves it some 600 instructions at the speed of memory: hence
// the forms.
template <typename T, Form kForm, int kSlices, Extra kExtra = Extra::kNone>
struct ExpandWithEpilogueKernel : Kernel {
  using Args = ExpandWithEpilogueArgs;
  using Count = std::conditional_t<kForm == Form::kAny, int, Whole>;
  using Shared = BlockExchange;
  static constexpr bool kLean = kForm >= Form::kLean;
  static constexpr bool kExtended = kExtra == Extra::kExpertBiasAndClamp;
  static constexpr int kThreads = kExpandWarps * kWarp;
  static constexpr int kResidentWarps = kForm == Form::kBase    ? 32
                                        : kForm == Form::kAny   ? 8
                                        : kLean && kSlices == 1 ? tuning::kLeanWarps
                                        : kLean || kSlices == 1 ? tuning::kMergedWarps
                                                                : 12;
  static constexpr int kMinBlocks = kResidentWarps / kExpandWarps;

  // A lane's share of one row.
  struct Share {
    int row = 0;
    bool held = false;
    RawOctet product[kSlices] = {};
    RawOctet residual = {};
  };

  static LORAPLEX_DEVICE Rows Typed(const Rows& rows) {
    constexpr DType kType = std::is_same_v<T, BFloat16> ? DType::kBFloat16 : DType::kFloat16;
    return {rows.data, rows.stride, kLean ? kType : rows.type};
  }

  static LORAPLEX_DEVICE bool Adapted(const LinearArgs& linear) {
    return kLean ? kForm == Form::kLean : linear.lora.table != nullptr;
  }

  static LORAPLEX_DEVICE bool HasResidual(const LinearArgs& linear) {
    return !(kLean && kSlices == 2) && linear.residual.data != nullptr;
  }

  // Only adapters need the sorted order.
  static LORAPLEX_DEVICE int RowOf(const LinearArgs& linear, int place) {
    return Adapted(linear) ? RowAt(linear.pairs, linear.rows, linear.weight.shape.experts, place)
                           : place;
  }

  static LORAPLEX_DEVICE Share StartShare(const Args& args, int place, int column, Count count) {
    const LinearArgs& linear = args.linear;
    Share share{.row = RowOf(linear, place)};
    LORAPLEX_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      share.product[slice] =
          Fetch(Typed(linear.product.values), share.row, column + slice * args.out_width, count);
    }
    if (HasResidual(linear))
      share.residual = Fetch(Typed(linear.residual), share.row, column, count);
    share.held = HeldExpert(linear.pairs, linear.weight.shape.experts, share.row) >= 0;
    return share;
  }

  // x W^T for outputs from `column` on.
  static LORAPLEX_DEVICE Octet BaseProduct(const LinearArgs& linear, int row, int part, int column,
                                           Count count, RawOctet raw) {
    if constexpr (!kLean) {
      if (linear.product.splits > 1) AddSplits(linear.product, row, column, count, raw);
      if (linear.product.values.type == DType::kInt32) {
        return ScaleIntegers(linear, row, part, column, count, raw);
      }
      if (linear.product.input_scales != nullptr)
        return ScaleFloat8(linear, row, part, column, count, raw);
    }
    return Decode(raw, Typed(linear.product.values).type);
  }

  static LORAPLEX_DEVICE void AddBias(const LinearArgs& linear, int row, int column, Count count,
                                      Octet& y) {
    const WeightShape& shape = linear.weight.shape;
    const int64_t expert = kExtended ? HeldExpert(linear.pairs, shape.experts, row) : 0;
    if (expert >= 0) Add(y, Read(linear.bias + expert * shape.outputs() + column, count));
  }

  static LORAPLEX_DEVICE void Activate(const LinearArgs& linear, int row, int column, Count count,
                                       Octet gate, Octet& y) {
    if (kSlices == 2 || (!kLean && IsGated(linear.activation))) {
      if (kSlices == 1) gate = Read(linear.gate, row, column, count);
      if (kExtended && linear.activation == Activation::kClampedSwiGlu) {
        LORAPLEX_UNROLL
        for (int j = 0; j < kOctet; ++j) y.at[j] = ClampedSwiGlu(gate.at[j], y.at[j]);
      } else {
        ApplyGate(gate,
                  kLean ? kExtra == Extra::kLeanGelu : linear.activation == Activation::kGeGlu, y);
      }
    } else if (!kLean && linear.activation == Activation::kSigmoid) {
      LORAPLEX_UNROLL
      for (float& value : y.at) value = Sigmoid(value);
    }
  }

  static LORAPLEX_DEVICE void WriteTile(const Args& args, const ExpandTile& tile) {
    const LinearArgs& linear = args.linear;
    const int column = linear.weight.shape.FirstOutput(tile.part) + tile.first;
    Count count = {};
    if constexpr (kForm == Form::kAny) count = tile.outputs;
    // Lanes past the last row read it too, which takes fewer instructions than not to.
    Share shares[2];
    LORAPLEX_UNROLL
    for (int i = 0; i < 2; ++i) {
      shares[i] = StartShare(args, tile.place + Min(OwnRow(i), tile.rows - 1), column, count);
    }
    Octet y[kSlices][2] = {};
    const uint32_t adjusted =
        Adapted(linear) ? Expand<T, kForm != Form::kAny>(args.shrunk, tile, y) : 0;

    LORAPLEX_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = shares[i].row;
      if (OwnRow(i) >= tile.rows) continue;
      LORAPLEX_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        const int part = tile.part + slice, own = column + slice * args.out_width;
        Octet& sums = y[slice][i];
        if (shares[i].held)
          Add(sums, BaseProduct(linear, row, part, own, count, shares[i].product[slice]));
        if ((adjusted >> OwnRow(i) & 1) != 0)
          Adjust(FindRecord(linear, row, part), tile.first, count, sums);
        if (!kLean && linear.bias != nullptr) AddBias(linear, row, own, count, sums);
      }
      Octet& out = y[kSlices - 1][i];
      Activate(linear, row, column, count, y[0][i], out);
      Scale(out, linear.scale * (linear.row_scale != nullptr ? linear.row_scale[row] : 1));
      if (HasResidual(linear)) Add(out, Decode(shares[i].residual, Typed(linear.residual).type));
      Write(Typed(linear.out), row, column, count, out);
    }
  }

  static LORAPLEX_DEVICE void Run(const Args& args, Shared& shared) {
    const LinearArgs& linear = args.linear;
    const int group = BlockIndex().z * kMostGridRows + BlockIndex().y;
    const int stacked = WarpIndex() & ((1 << args.stack_shift) - 1);
    const int place = ((group << args.stack_shift) + stacked) * args.window;
    const int rows = Min(args.window, linear.rows - place);
    const int across = (BlockIndex().x * kExpandWarps + WarpIndex()) >> args.stack_shift;
    int part = 0;
    LORAPLEX_UNROLL
    for (int i = 1; i < kMaxParts; ++i) part += kSlices == 1 && across >= args.first_warps[i];
    const int first = (across - args.first_warps[part]) * kExpandOutputs;
    const int outputs = linear.weight.shape.part_outputs[part] - first, own = Quad() * kOctet;
    if (rows > 0 && outputs > 0) WriteTile(args, {place, rows, part, first + own, outputs - own});

    if (kSlices == 2 || !args.fused_norm ||
        !ArrivesLast(linear.counters + group, GridSize().x, shared))
      return;
    const RowNorm norm{linear.norm.weight, linear.norm.epsilon, Typed(linear.norm.out)};
    LORAPLEX_ROLLED
    for (int i = place; i < place + rows; ++i) {
      Normalize<kThreads>(Typed(linear.out), RowOf(linear, i), 0, args.out_width, norm, shared);
    }
  }
};

Form FormOf(const LinearArgs& args) {
  const Rows all[] = {args.product.values, args.gate, args.residual, args.out, args.norm.out};
  const auto whole = [](int width) { return width % kExpandOutputs == 0; };
  const auto typed = [&](const Rows& rows) {
    return rows.data == nullptr || rows.type == args.weight.type;
  };
  if (!std::ranges::all_of(args.weight.shape.part_outputs, whole) ||
      !std::ranges::all_of(all, HasAlignedOctets) || args.product.split_stride % kOctet != 0 ||
      reinterpret_cast<uintptr_t>(args.bias) % sizeof(Pack) != 0) {
    return Form::kAny;
  }
  const bool plain_epilogue =
      args.bias == nullptr && args.gate.data == nullptr &&
      (args.activation == Activation::kNone ||
       (IsGated(args.activation) && args.activation != Activation::kClampedSwiGlu &&
        args.residual.data == nullptr));
  if (!std::ranges::all_of(all, typed) || args.product.splits > 1 ||
      args.product.input_scales != nullptr || !plain_epilogue) {
    return Form::kWhole;
  }
  return args.lora.table != nullptr ? Form::kLean : Form::kBase;
}

template <typename T, Form kForm, int kSlices>
LaunchStatus LaunchLean(Dim grid, const ExpandWithEpilogueArgs& args, Stream stream) {
  if constexpr (kSlices == 2) {
    if (args.linear.activation == Activation::kGeGlu)
      return Launch<ExpandWithEpilogueKernel<T, kForm, kSlices, Extra::kLeanGelu>>(grid, args,
                                                                                   stream);
  }
  return Launch<ExpandWithEpilogueKernel<T, kForm, kSlices>>(grid, args, stream);
}

template <typename T, Form kForm, int kSlices>
LaunchStatus LaunchGeneral(Dim grid, const ExpandWithEpilogueArgs& args, Stream stream) {
  const LinearArgs& linear = args.linear;
  if (linear.activation == Activation::kClampedSwiGlu ||
      (linear.bias != nullptr && linear.pairs.experts != nullptr)) {
    return Launch<ExpandWithEpilogueKernel<T, kForm, kSlices, Extra::kExpertBiasAndClamp>>(
        grid, args, stream);
  }
  return Launch<ExpandWithEpilogueKernel<T, kForm, kSlices>>(grid, args, stream);
}

template <typename T, int kSlices>
LaunchStatus LaunchForm(Dim grid, const ExpandWithEpilogueArgs& args, Stream stream) {
  // float32 is for checking, and not worth more kernels.
  if constexpr (sizeof(T) == 2) {
    const Form form = FormOf(args.linear);
    if (form == Form::kBase) return LaunchLean<T, Form::kBase, kSlices>(grid, args, stream);
    if (form == Form::kLean) return LaunchLean<T, Form::kLean, kSlices>(grid, args, stream);
    if (form == Form::kWhole) return LaunchGeneral<T, Form::kWhole, kSlices>(grid, args, stream);
  }
  return LaunchGeneral<T, Form::kAny, kSlices>(grid, args, stream);
}

}  // namespace

LaunchStatus ExpandWithEpilogue(const LinearArgs& args, Stream stream) {
  if (args.rows == 0) return {};
  const WeightShape& shape = args.weight.shape;
  const bool merged = IsGated(args.activation) && args.gate.data == nullptr;
  if (merged && (shape.parts != 2 || shape.part_outputs[0] != shape.part_outputs[1])) {
    return {"ExpandWithEpilogue: a gated activation needs a gate, or two parts of one width"};
  }
  if (args.product.splits > 1 && ElementBytes(args.product.values.type) != 4) {
    return {"ExpandWithEpilogue: a product in splits must be float32 or int32"};
  }
  const bool norm = args.norm.weight != nullptr;
  const int across = TilesBefore(shape, merged ? 1 : shape.parts, kExpandOutputs);
  const int window = WindowRows(args.rows, kExpandRows, 1, across, tuning::kLeastExpandWarps);
  // Warps that take the same outputs share their B.
  const int stack_shift =
      args.lora.long_runs && window == kExpandRows ? tuning::kExpandStackShift : 0;
  const int groups = Pieces(args.rows, window << stack_shift);
  ExpandWithEpilogueArgs own{
      .linear = args,
      .shrunk = PlanShrink(args),
      .window = window,
      .stack_shift = stack_shift,
      .out_width = merged ? shape.part_outputs[0] : shape.outputs(),
      .fused_norm = norm && !merged && window <= tuning::kMostFusedNormRows && groups <= kCounters};
  for (int part = 0; part < kMaxParts; ++part)
    own.first_warps[part] = TilesBefore(shape, part, kExpandOutputs);
  const Dim grid{Pieces(across << stack_shift, kExpandWarps), Min(groups, kMostGridRows),
                 Pieces(groups, kMostGridRows)};
  const LaunchStatus status = WithFloatType(args.weight.type, [&](auto element) {
    using T = decltype(element);
    return merged ? LaunchForm<T, 2>(grid, own, stream) : LaunchForm<T, 1>(grid, own, stream);
  });
  if (!status.ok() || !norm || own.fused_norm) return status;
  return RmsNorm({.rows = args.rows, .width = own.out_width, .x = args.out, .norm = args.norm},
                 stream);
}

}  // namespace loraplex::cuda
