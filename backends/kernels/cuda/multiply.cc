#include "backends/kernels/cuda/inputs.h"
#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/multiply_tile.h"

namespace loraplex::cuda {
namespace {

// The scratch holds the product, then any prepared inputs, then their scales.
struct Plan {
  int tile_rows = 0;
  Dim grid;
  int stages_per_split = 0;
  // Without its addresses.
  Product product;
  int element_bytes = 0;
  // The caller's x or codes, or null if they need to be prepared.
  const void* direct = nullptr;
  int64_t stride_bytes = 0;
  int64_t inputs_offset = 0;
  int64_t scales_offset = 0;
  int64_t bytes = 0;
};

void PlanGrid(const MultiplyArgs& args, Plan& plan) {
  const WeightShape& shape = args.weight.shape;
  if (args.pairs.experts != nullptr) {
    plan.tile_rows = PairTileRows(args.rows, shape.experts);
    plan.grid.y = MostPairTiles(args.rows, shape.experts);
  } else {
    plan.tile_rows = args.rows > kShortTile ? kTallTile : kShortTile;
    plan.grid.y = Pieces(args.rows, plan.tile_rows);
  }
  plan.grid.x = TilesBefore(shape, shape.parts, GroupTile::kOutputs);
  const int stages = Pieces(static_cast<int>(RowBytes(args.weight)), kStageRowBytes);
  const int most = Min(tuning::kMostMultiplySplits, stages / tuning::kLeastStagesPerSplit);
  const int splits = Max(1, Min(most, tuning::kMultiplyBlocks / Max(1, plan.grid.x * plan.grid.y)));
  plan.stages_per_split = Pieces(stages, splits);
  plan.grid.z = Pieces(stages, plan.stages_per_split);
}

Plan PlanMultiply(const MultiplyArgs& args) {
  const DeviceWeight& weight = args.weight;
  Plan plan;
  PlanGrid(args, plan);

  const bool int8 = weight.coding == Coding::kInt8Inputs;
  // A product in one piece is rounded as cuBLAS would round it, which halves what
  // ExpandWithEpilogue reads.
  const bool rounded = weight.coding == Coding::kPlain && plan.grid.z == 1;
  Product& product = plan.product;
  product.values = {.stride = RoundUp(weight.shape.outputs(), kOctet),
                    .type = int8      ? DType::kInt32
                            : rounded ? weight.type
                                      : DType::kFloat32};
  product.splits = plan.grid.z;
  product.split_stride = args.rows * product.values.stride;
  plan.bytes = product.splits * product.split_stride * ElementBytes(product.values.type);

  plan.element_bytes = int8 ? 1 : ElementBytes(weight.type);
  plan.direct = int8 ? args.codes : args.x.data;
  plan.stride_bytes = (int8 ? args.codes_stride : args.x.stride) * plan.element_bytes;
  if (plan.direct != nullptr && weight.input_order == nullptr &&
      reinterpret_cast<uintptr_t>(plan.direct) % 16 == 0 && plan.stride_bytes % 16 == 0 &&
      weight.shape.inputs * plan.element_bytes % 16 == 0) {
    return plan;
  }
  const int64_t rows = int64_t{weight.shape.parts} * args.rows;
  plan.direct = nullptr;
  plan.stride_bytes = int64_t{weight.depth} * plan.element_bytes;
  plan.inputs_offset = plan.bytes;
  plan.scales_offset = plan.inputs_offset + rows * plan.stride_bytes;
  plan.bytes = plan.scales_offset + rows * static_cast<int64_t>(sizeof(float));
  return plan;
}

template <typename T>
T* InScratch(const MultiplyArgs& args, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(args.scratch) + offset);
}

template <typename T, int kBits, bool kFloat4 = false>
LaunchStatus LaunchTiles(const Plan& plan, const TileArgs& args, Stream stream) {
  return plan.tile_rows == kShortTile
             ? Launch<TileKernel<T, kBits, kShortTile, kFloat4>>(plan.grid, args, stream)
             : Launch<TileKernel<T, kBits, kTallTile, kFloat4>>(plan.grid, args, stream);
}

}  // namespace

int64_t ScratchBytes(const MultiplyArgs& args) { return PlanMultiply(args).bytes; }

Product ProductOf(const MultiplyArgs& args) {
  const Plan plan = PlanMultiply(args);
  Product product = plan.product;
  product.values.data = args.scratch;
  if (args.weight.coding != Coding::kInt8Inputs) return product;
  if (args.codes != nullptr) {
    product.input_scales = args.code_scales;
  } else {
    product.input_scales = InScratch<float>(args, plan.scales_offset);
    product.scales_part_stride = args.rows;
  }
  return product;
}

LaunchStatus Multiply(const MultiplyArgs& args, Stream stream) {
  if (args.rows == 0) return {};
  const DeviceWeight& weight = args.weight;
  if (weight.coding != Coding::kInt8Inputs && args.x.type != weight.type) {
    return {"Multiply: x is not of the weight's type"};
  }
  if (reinterpret_cast<uintptr_t>(weight.values) % 16 != 0 || RowBytes(weight) % 16 != 0) {
    return {"Multiply: the weight's rows do not start at multiples of 16 bytes"};
  }
  const Plan plan = PlanMultiply(args);
  if (plan.grid.y > kMostGridRows) return {"Multiply: a step has too many rows or pairs"};
  TileArgs tile{.weight = weight,
                .rows = args.rows,
                .pairs = args.pairs,
                .inputs = static_cast<const std::byte*>(plan.direct),
                .stride_bytes = plan.stride_bytes,
                .input_bytes = weight.shape.inputs * plan.element_bytes,
                .stages_per_split = plan.stages_per_split,
                .product = ProductOf(args)};
  if (plan.direct == nullptr) {
    auto* const inputs = InScratch<std::byte>(args, plan.inputs_offset);
    const LaunchStatus status =
        PrepareInputs(args, inputs, InScratch<float>(args, plan.scales_offset), stream);
    if (!status.ok()) return status;
    tile.inputs = inputs;
    tile.part_bytes = args.rows * plan.stride_bytes;
    tile.input_bytes = static_cast<int>(plan.stride_bytes);
  }
  if (weight.coding == Coding::kInt8Inputs) return LaunchTiles<int8_t, 0>(plan, tile, stream);
  return WithFloatType(weight.type, [&](auto element) {
    using T = decltype(element);
    if (weight.coding == Coding::kPlain) return LaunchTiles<T, 0>(plan, tile, stream);
    if (weight.coding == Coding::kUInt4) return LaunchTiles<T, 4>(plan, tile, stream);
    if (weight.coding == Coding::kFloat4)
      return LaunchTiles<T, 4, /*kFloat4=*/true>(plan, tile, stream);
    return LaunchTiles<T, 8>(plan, tile, stream);
  });
}

}  // namespace loraplex::cuda
