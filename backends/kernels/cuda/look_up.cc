// Reads rows of a weight as floats: all of them to dequantize it, or a token's for an embedding.

#include <type_traits>

#include "backends/kernels/cuda/codes.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/lora_window.h"

namespace loraplex::cuda {
namespace {

constexpr int kLookUpThreads = 128;

// Eight places of one of a weight's rows.
template <bool kFloat4>
LORAPLEX_DEVICE Octet ReadPlaces(const DeviceWeight& weight, OutputTile output, int place) {
  const int64_t row = weight.shape.FirstOutput(output.part) + output.first;
  if (weight.coding == Coding::kPlain) {
    return Read({const_cast<void*>(weight.values), weight.depth, weight.type}, row, place,
                weight.shape.inputs - place);
  }
  using Group = std::conditional_t<kFloat4, Float4Tile, GroupTile>;
  const Group& group =
      GroupsOf<Group>(weight, 0, output.part, output.first)[place >> weight.group_shift];
  const int in_tile = output.first % GroupTile::kOutputs;
  const std::byte* const codes = static_cast<const std::byte*>(weight.values) +
                                 row * RowBytes(weight) + place * CodeBits(weight) / 8;
  Octet values;
  if constexpr (kFloat4) {
    values = Decode(Float4As<BFloat16>(Load<Codes<4>>(codes)), DType::kBFloat16);
    Scale(values, FloatOf(uint32_t{group.scales[in_tile]} << 16));
  } else {
    values = weight.coding == Coding::kUInt4
                 ? CodesAsFloats<4>(Load<Codes<4>>(codes), group.zeros[in_tile], false)
                 : CodesAsFloats<8>(Load<Codes<8>>(codes), group.zeros[in_tile],
                                    weight.coding == Coding::kFloat8);
    Scale(values, group.scales[in_tile]);
  }
  return values;
}

// This thread's share of: out[row] = scale * weight[output], or zeros if `output` is -1.
template <bool kFloat4>
LORAPLEX_DEVICE void CopyRow(const DeviceWeight& weight, int output, float scale, const Rows& out,
                             int row) {
  const int place = (BlockIndex().y * kLookUpThreads + ThreadIndex()) * kOctet;
  if (place >= weight.depth) return;
  const OutputTile found = FindTile(weight.shape, Max(output, 0), 1);
  Octet values = {};
  if (output >= 0) values = ReadPlaces<kFloat4>(weight, found, place);
  Scale(values, scale);
  if (weight.input_order == nullptr) {
    Write(out, row, place, weight.shape.inputs - place, values);
    return;
  }
  LORAPLEX_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const int input = weight.input_order[found.part * weight.depth + place + i];
    if (input >= 0) Write(out, row, input, 1, {{values.at[i]}});
  }
}

// Launches the form of a kernel that suits the weight, for `rows` of its rows.
template <template <bool> typename Typed>
LaunchStatus LaunchFor(const DeviceWeight& weight, int rows,
                       const typename Typed<false>::Args& args, Stream stream) {
  const Dim grid{rows, Pieces(weight.depth, kLookUpThreads * kOctet)};
  return weight.coding == Coding::kFloat4 ? Launch<Typed<true>>(grid, args, stream)
                                          : Launch<Typed<false>>(grid, args, stream);
}

struct DequantizeArgs {
  DeviceWeight weight;
  Rows out;
};

template <bool kFloat4>
struct DequantizeKernel : Kernel {
  using Args = DequantizeArgs;
  static constexpr int kThreads = kLookUpThreads;
  static constexpr int kMinBlocks = 12;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    CopyRow<kFloat4>(args.weight, BlockIndex().x, 1, args.out, BlockIndex().x);
  }
};

struct EmbedKernelArgs {
  EmbedArgs embed;
  LinearArgs linear;
  ShrinkPlan plan;
  float* row_scale;
};

// With adapters, it prepares what ExpandWithEpilogue takes: the table's rows as the product, the
// tokens' rows of A as t, and a row scale of 0 for tokens outside the table.
template <bool kFloat4>
struct EmbedKernel : Kernel {
  using Args = EmbedKernelArgs;
  static constexpr int kThreads = kLookUpThreads;

  static LORAPLEX_DEVICE void Run(const Args& args, Shared&) {
    const EmbedArgs& embed = args.embed;
    const int row = BlockIndex().x;
    int token = embed.tokens[row] - embed.first_token;
    if (token < 0 || token >= embed.table.shape.outputs()) token = -1;
    const bool plain = embed.lora.table == nullptr;
    CopyRow<kFloat4>(embed.table, token, plain ? embed.scale : 1,
                     plain ? embed.out : args.linear.product.values, row);
    if (plain || BlockIndex().y > 0) return;

    if (ThreadIndex() == 0) args.row_scale[row] = token >= 0 ? 1 : 0;
    const int rank = ThreadIndex();
    if (rank >= kRankStep) return;
    auto cursor = RankCursor::At(FindRecord(args.linear, row, 0));
    for (int step = 0;; ++step, cursor = cursor.Next()) {
      const int64_t index = args.plan.Index(step, 0, row);
      const Rows a{const_cast<void*>(cursor.record.a), cursor.record.rank, embed.table.type};
      const bool held = token >= 0 && rank < cursor.count();
      args.plan.t[index * kRankStep + rank] =
          held ? Read(a, token, cursor.first + rank, 1).at[0] * cursor.scale() : 0;
      if (rank == 0) args.plan.steps[index] = cursor.step(embed.table.type);
      if (!cursor.more()) return;
    }
  }
};

// All but its addresses in the scratch, which holds the product, LoRA's share and the row scales.
LinearArgs AsLinear(const EmbedArgs& args) {
  const int32_t width = args.table.shape.inputs;
  // With one input, t has one split.
  return {.weight = {.shape = {.inputs = 1, .part_outputs = {width}}, .type = args.table.type},
          .rows = args.rows,
          .lora = args.lora,
          .product = {.values = {.stride = RoundUp(width, kOctet), .type = DType::kFloat32}},
          .scale = args.scale,
          .out = args.out};
}

}  // namespace

LaunchStatus Dequantize(const DeviceWeight& weight, const Rows& out, Stream stream) {
  if (!IsWeightOnly(weight.coding) || weight.shape.experts != 1) {
    return {"Dequantize: the weight is not a dense weight-only one"};
  }
  return LaunchFor<DequantizeKernel>(weight, weight.shape.outputs(), {weight, out}, stream);
}

int64_t ScratchBytes(const EmbedArgs& args) {
  if (args.lora.table == nullptr) return 0;
  const LinearArgs linear = AsLinear(args);
  return args.rows * (linear.product.values.stride + 1) * sizeof(float) + ScratchBytes(linear);
}

LaunchStatus Embed(const EmbedArgs& args, Stream stream) {
  if (args.table.coding == Coding::kInt8Inputs) return {"Embed: the table takes int8"};
  if (args.lora.table == nullptr)
    return LaunchFor<EmbedKernel>(args.table, args.rows, {args}, stream);

  LinearArgs linear = AsLinear(args);
  auto* const product = static_cast<float*>(args.scratch);
  auto* const of_lora =
      reinterpret_cast<std::byte*>(product + args.rows * linear.product.values.stride);
  auto* const row_scale = reinterpret_cast<float*>(of_lora + ScratchBytes(linear));
  linear.product.values.data = product;
  linear.lora.scratch = of_lora;
  linear.row_scale = row_scale;
  const LaunchStatus status = LaunchFor<EmbedKernel>(
      args.table, args.rows, {args, linear, PlanShrink(linear), row_scale}, stream);
  return status.ok() ? ExpandWithEpilogue(linear, stream) : status;
}

}  // namespace loraplex::cuda
