#include "backends/kernels/cuda/linear.h"

#include <cmath>
#include <numeric>
#include <string>
#include <utility>

#include "backends/kernels/cuda/testing/harness.h"
#include "backends/kernels/cuda/testing/random_layer.h"

namespace loraplex::cuda::testing {
namespace {

using Layout = Table::Layout;

constexpr Coding kWeightOnly[] = {Coding::kUInt4, Coding::kInt8, Coding::kFloat8, Coding::kFloat4};

struct Call {
  int tokens = 0;
  // With experts. Ids below and above the held ones are drawn too.
  int slots = 0;
  bool input_by_token = false;
  Layout layout = Layout::kAligned;
  bool long_runs = false;
  bool hand_codes = false;
  Activation activation = Activation::kNone;
  bool give_gate = false;
  // Bias, row scale, scale, a residual in place, and a norm.
  bool whole_epilogue = false;
  bool without_bias = false;
  double input_deviation = 1;
  // Each token picks all experts in order, as latent attention picks its heads.
  bool all_experts = false;
};

std::vector<int32_t> RunsOfAdapters(int tokens, int adapters) {
  std::vector<int32_t> indices;
  for (int run = 0; std::ssize(indices) < tokens; ++run) {
    indices.insert(indices.end(), run % 3 == 1 ? Uniform(9, 20) : Uniform(1, 3),
                   (run + 1) % (adapters + 1) - 1);
  }
  indices.resize(tokens);
  return indices;
}

double Gated(Activation activation, double gate, double up) {
  if (activation == Activation::kGeGlu) return Gelu(gate) * up;
  if (activation == Activation::kSwiGlu) return gate * Sigmoid(gate) * up;
  gate = std::min(gate, 7.0);
  return gate * Sigmoid(1.702 * gate) * (std::clamp(up, -7.0, 7.0) + 1);
}

// `y` is a row of x W^T + LoRA + bias.
std::vector<double> AfterEpilogue(const LinearArgs& args, int row, std::vector<double> y,
                                  const Table& gate, const Table& residual) {
  const bool merged = IsGated(args.activation) && args.gate.data == nullptr;
  std::vector<double> out(y.begin() + (merged ? std::ssize(y) / 2 : 0), y.end());
  for (int i = 0; i < std::ssize(out); ++i) {
    if (args.activation == Activation::kSigmoid) out[i] = Sigmoid(out[i]);
    if (IsGated(args.activation))
      out[i] = Gated(args.activation, merged ? y[i] : gate.At(row, i), out[i]);
    if (args.row_scale != nullptr) out[i] *= args.scale * args.row_scale[row];
    if (args.residual.data != nullptr) out[i] += residual.At(row, i);
  }
  return out;
}

void RunProduct(const Call& call, int input_rows, LinearArgs& args) {
  const WeightShape& shape = args.weight.shape;
  if (call.slots > 0) {
    args.pairs.sorted = Poisoned(SortedPairsBytes(args.rows, shape.experts));
    Run(SortPairs(args.pairs, args.rows, shape.experts, ThreadStream()));
  }
  MultiplyArgs multiply{args.weight, args.rows, args.x, args.pairs};
  if (call.hand_codes) {
    const QuantizeArgs quantize{args.weight,  input_rows,
                                args.x,       Poisoned<int8_t>(input_rows * shape.inputs),
                                shape.inputs, Poisoned<float>(input_rows)};
    Run(Quantize(quantize, ThreadStream()));
    multiply.x = {};
    multiply.codes = quantize.codes;
    multiply.codes_stride = quantize.codes_stride;
    multiply.code_scales = quantize.scales;
  }
  multiply.scratch = Poisoned(ScratchBytes(multiply));
  Run(Multiply(multiply, ThreadStream()));
  args.product = ProductOf(multiply);
}

void CheckLinear(const LayerSpec& spec, const Call& call) {
  Describe("type " + std::to_string(static_cast<int>(spec.type)) + ", coding " +
           std::to_string(static_cast<int>(spec.coding)) + ", group " + std::to_string(spec.group) +
           ", inputs " + std::to_string(spec.inputs) + ", tokens " + std::to_string(call.tokens));
  const RandomLayer layer(spec);
  const int slots = std::max(1, call.slots), rows = call.tokens * slots;
  const int parts = std::ssize(spec.widths), outputs = layer.weight().shape.outputs();
  const bool merged = IsGated(call.activation) && !call.give_gate;
  const int width = merged ? outputs / 2 : outputs;
  const int input_rows = call.input_by_token ? call.tokens : rows;
  const Table x =
      Table(input_rows, spec.inputs, spec.type, call.layout).Randomize(call.input_deviation);
  const Table gate = Table(rows, width, spec.type, call.layout).Randomize(call.input_deviation);
  Table out(rows, width, spec.type, call.layout);
  const Table normalized(rows, width, spec.type, call.layout);
  const std::vector<int32_t> adapters = RunsOfAdapters(call.tokens, std::ssize(spec.ranks));

  LinearArgs args{.weight = layer.weight(),
                  .rows = rows,
                  .x = x.rows(),
                  .lora = layer.LoraFor(adapters, call.long_runs),
                  .activation = call.activation,
                  .gate = call.give_gate ? gate.rows() : Rows(),
                  .out = out.rows(),
                  .counters = Counters()};
  std::vector<int32_t> experts(rows, 1);
  if (call.slots > 0) {
    for (int row = 0; row < rows; ++row)
      experts[row] = call.all_experts ? 1 + row % slots : Uniform(0, spec.experts + 1);
    args.pairs = {Upload(experts), slots, /*first_expert=*/1, call.input_by_token};
  }
  if (call.whole_epilogue) {
    if (!call.without_bias) args.bias = NormalFloats(spec.experts * outputs);
    args.row_scale = NormalFloats(rows);
    args.scale = 0.5;
    args.residual = out.Randomize().rows();
    args.norm = {NormalFloats(width), 0.25, normalized.rows()};
  }

  const std::vector<double> inputs = x.Values();
  std::vector<double> expected;
  for (int row = 0; row < rows; ++row) {
    const auto first = inputs.begin() + (call.input_by_token ? row / slots : row) * spec.inputs;
    const int expert = experts[row] - 1;
    std::vector<double> y;
    for (int part = 0; part < parts && expert >= 0 && expert < spec.experts; ++part) {
      std::ranges::copy(
          layer.Project({first, first + spec.inputs}, expert * parts + part, adapters[row / slots]),
          std::back_inserter(y));
    }
    for (size_t i = 0; args.bias != nullptr && i < y.size(); ++i)
      y[i] += args.bias[expert * outputs + i];
    y.resize(outputs);
    std::ranges::copy(AfterEpilogue(args, row, y, gate, out), std::back_inserter(expected));
  }

  RunProduct(call, input_rows, args);
  args.lora.scratch = Poisoned(ScratchBytes(args));
  Run(Shrink(args, ThreadStream()));
  Run(ExpandWithEpilogue(args, ThreadStream()));
  out.ExpectClose(expected, spec.type);
  if (call.whole_epilogue) {
    normalized.ExpectClose(Normalized(out.Values(), width, args.norm), spec.type);
  }
}

const Case kLora("LoraInBothFormsWithRanksFrom1To512", [] {
  for (const DType type : kFloatTypes) {
    CheckLinear({.type = type,
                 .inputs = 75,
                 .widths = {70, 13, 33},
                 .ranks = {{1, 0, 5}, {16, 512, 0}, {0, 18, 3}, {}}},
                {.tokens = 45, .layout = Layout::kOdd, .long_runs = true, .whole_epilogue = true});
    CheckLinear({.type = type, .inputs = 328, .widths = {520, 8}, .ranks = {{8}, {16}, {20}, {}}},
                {.tokens = 26, .whole_epilogue = true});
  }
});

// Sizes as models have them take kernels of their own, and the rows choose the windows.
const Case kWhole("WholeTilesWithAndWithoutAdapters", [] {
  using Ranks = std::vector<std::vector<int>>;
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    for (const Ranks& ranks : {Ranks{}, Ranks{{16, 0, 8}, {4, 512, 0}, {7, 36, 16}, {}}}) {
      for (const bool without_bias : {false, true}) {
        CheckLinear({.type = type, .inputs = 256, .widths = {128, 64, 64}, .ranks = ranks},
                    {.tokens = 37, .whole_epilogue = true, .without_bias = without_bias});
      }
      CheckLinear(
          {.type = type, .experts = 3, .inputs = 128, .widths = {64, 64}, .ranks = ranks},
          {.tokens = 21, .slots = 2, .input_by_token = true, .activation = Activation::kSwiGlu});
    }
  }
  for (const int tokens : {131, 259, 517}) {
    LayerSpec spec{.type = DType::kBFloat16,
                   .inputs = 8,
                   .widths = {2048},
                   .ranks = {{16, 0}, {20, 4}, {3, 16}}};
    CheckLinear(spec, {.tokens = tokens,
                       .long_runs = tokens > 500,
                       .whole_epilogue = true,
                       .without_bias = true});
    spec.widths = {2048, 2048};
    CheckLinear(spec,
                {.tokens = tokens, .long_runs = tokens > 500, .activation = Activation::kSwiGlu});
  }
});

const Case kOneRow("FewRowsSplitTheirInputsAndFuseTheNorm", [] {
  for (const DType type : kFloatTypes) {
    CheckLinear({.type = type, .inputs = 2304, .widths = {24}, .ranks = {{16}}},
                {.tokens = 1, .whole_epilogue = true});
    CheckLinear({.type = type, .inputs = 520, .widths = {8, 8}},
                {.tokens = 3, .activation = Activation::kSwiGlu});
    CheckLinear({.type = type, .inputs = 16, .widths = {4200}, .ranks = {{4}}},
                {.tokens = 2, .whole_epilogue = true});
  }
});

const Case kActivations("ActivationsComeAfterLoraAndBias", [] {
  for (const DType type : kFloatTypes) {
    const LayerSpec spec{
        .type = type, .inputs = 40, .widths = {269, 269}, .ranks = {{2, 9}, {4, 0}, {0, 4}}};
    CheckLinear(spec, {.tokens = 30,
                       .long_runs = true,
                       .activation = Activation::kSwiGlu,
                       .whole_epilogue = true});
    CheckLinear(spec, {.tokens = 3, .activation = Activation::kSwiGlu, .give_gate = true});
    CheckLinear(spec, {.tokens = 3, .activation = Activation::kSigmoid});
    CheckLinear(spec, {.tokens = 0, .whole_epilogue = true});
    const LayerSpec regular{
        .type = type, .inputs = 40, .widths = {264, 264}, .ranks = {{8}, {4}, {4}}};
    CheckLinear(regular, {.tokens = 24, .long_runs = true, .activation = Activation::kSwiGlu});
    CheckLinear(regular, {.tokens = 2, .activation = Activation::kSwiGlu, .give_gate = true});
  }
});

const Case kGeGlu("GeGluInEveryForm", [] {
  using Ranks = std::vector<std::vector<int>>;
  constexpr Activation kGelu = Activation::kGeGlu;
  for (const DType type : kFloatTypes) {
    for (const int width : {21, 64}) {
      for (const Ranks& ranks : {Ranks{}, Ranks{{2, 9}, {4, 0}, {0, 4}}}) {
        LayerSpec spec{.type = type, .inputs = 40, .widths = {width, width}, .ranks = ranks};
        CheckLinear(spec, {.tokens = 9, .activation = kGelu});
        CheckLinear(spec, {.tokens = 9, .activation = kGelu, .whole_epilogue = true});
        CheckLinear(spec, {.tokens = 3, .activation = kGelu, .give_gate = true});
        spec.experts = 3;
        CheckLinear(spec, {.tokens = 5, .slots = 2, .input_by_token = true, .activation = kGelu});
      }
    }
  }
  for (const Coding coding :
       {Coding::kUInt4, Coding::kInt8, Coding::kFloat8, Coding::kInt8Inputs}) {
    CheckLinear({DType::kFloat16, coding, 1, 128, {64, 64}, 0, false, {{4}}},
                {.tokens = 5, .activation = kGelu});
  }
});

const Case kExperts("ExpertsInShortAndTallTiles", [] {
  for (const DType type : kFloatTypes) {
    CheckLinear(
        {.type = type, .experts = 7, .inputs = 48, .widths = {21, 21}, .ranks = {{3}, {8}, {1}}},
        {.tokens = 24, .slots = 3, .input_by_token = true, .activation = Activation::kSwiGlu});
    CheckLinear({.type = type, .experts = 2, .inputs = 21, .widths = {131}},
                {.tokens = 150, .slots = 2, .layout = Layout::kOdd, .whole_epilogue = true});
  }
  // So many pairs that the gather form takes whole windows.
  CheckLinear({.type = DType::kFloat16, .experts = 3, .inputs = 8, .widths = {8}, .ranks = {{4}}},
              {.tokens = 1100, .slots = 8, .input_by_token = true});
});

const Case kClamped("ExpertBiasesAndClampedSwiGluInEveryForm", [] {
  using Ranks = std::vector<std::vector<int>>;
  // Both limits cut off some values.
  Call call{.tokens = 5, .activation = Activation::kClampedSwiGlu, .input_deviation = 5};
  for (const DType type : kFloatTypes) {
    for (const int width : {21, 64}) {
      for (const Ranks& ranks : {Ranks{}, Ranks{{2, 9}, {4, 0}, {0, 4}}}) {
        LayerSpec spec{.type = type, .inputs = 40, .widths = {width, width}, .ranks = ranks};
        for (const bool give_gate : {false, true}) {
          call.give_gate = give_gate;
          CheckLinear(spec, call);
        }
        spec.experts = 3;
        for (const Activation activation :
             {Activation::kClampedSwiGlu, Activation::kSwiGlu, Activation::kNone}) {
          CheckLinear(spec, {.tokens = 5,
                             .slots = 2,
                             .activation = activation,
                             .whole_epilogue = true,
                             .input_deviation = 5});
        }
      }
    }
  }
});

const Case kClampedNan("ClampedSwiGluKeepsNan", [] {
  Table product(1, 4, DType::kFloat32);
  product.Set(0, 1, 1);
  product.Set(0, 2, 1);
  const Table out = Table(1, 2, DType::kFloat32).Randomize();
  Run(ExpandWithEpilogue({.weight = {.shape = {1, 8, 2, {2, 2}}},
                          .rows = 1,
                          .product = {product.rows()},
                          .activation = Activation::kClampedSwiGlu,
                          .out = out.rows()},
                         ThreadStream()));
  Check(std::isnan(out.At(0, 0)), "a gate of NaN is lost");
  Check(std::isnan(out.At(0, 1)), "an up projection of NaN is lost");
});

const Case kFloat4("Float4ExpertsInSlicesOfGptOss", [] {
  for (const auto& [inputs, first_in_group] :
       {std::pair(2880, 0), {1440, 0}, {720, 0}, {720, 16}}) {
    const LayerSpec spec{.type = DType::kBFloat16,
                         .coding = Coding::kFloat4,
                         .experts = 2,
                         .inputs = inputs,
                         .widths = {12, 12},
                         .group = 32,
                         .ranks = {{4}},
                         .first_in_group = first_in_group};
    CheckLinear(spec, {.tokens = inputs == 720 ? 25 : 2,
                       .slots = 2,
                       .input_by_token = true,
                       .activation = Activation::kClampedSwiGlu,
                       .whole_epilogue = true});
  }
});

const Case kFloat4Bytes("Float4TakesFourAndAHalfBitsAWeight", [] {
  constexpr int kOutputs = 128, kInputs = 2880;
  std::vector<int32_t> groups(kInputs);
  for (int i = 0; i < kInputs; ++i) groups[i] = i / 32;
  const HostMatrix matrix{.outputs = kOutputs, .num_groups = kInputs / 32, .groups = groups.data()};
  const WeightPacker packer({&matrix, 1}, 1, kInputs, Coding::kFloat4, DType::kBFloat16);
  Check(packer.bytes() == kOutputs * kInputs * 9 / 16, "the wrong size");
});

const Case kManySlots("HeadsAsExpertsAndTenOf512", [] {
  LayerSpec spec{
      .type = DType::kBFloat16, .experts = 128, .inputs = 8, .widths = {8}, .ranks = {{4}}};
  CheckLinear(spec, {.tokens = 3, .slots = 128, .all_experts = true});
  spec.experts = 512;
  CheckLinear(spec, {.tokens = 4, .slots = 10, .input_by_token = true});
});

const Case kCoded("WeightOnlyCodesInEveryGrouping", [] {
  for (const DType type : kFloatTypes) {
    for (const Coding coding : kWeightOnly) {
      for (const int group : {0, 32, 64, 128, 256, 24, -1}) {
        CheckLinear(
            {type, coding, 1, group == 256 ? 1064 : 296, {group == 64 ? 133 : 20, 9}, group},
            {.tokens = group == 32   ? 19
                       : group == 64 ? 9
                                     : 1});
      }
      CheckLinear({type, coding, 3, 75, {12, 12}, -1, false, {{4}}},
                  {.tokens = 6, .slots = 2, .input_by_token = true, .layout = Layout::kOdd});
    }
  }
});

const Case kInt8("Int8InputsHandedOrQuantizedForEachMatrix", [] {
  constexpr Coding kCoding = Coding::kInt8Inputs;
  for (const DType type : kFloatTypes) {
    for (const int inputs : {640, 101}) {
      const LayerSpec spec{type, kCoding, 1,    inputs, {16, inputs == 640 ? 24 : 21, 8},
                           0,    false,   {{4}}};
      CheckLinear(spec, {.tokens = inputs == 640 ? 3 : 20, .hand_codes = true});
    }
    CheckLinear({type, kCoding, 1, 2100, {13, 20, 9}, 0, /*own_forms=*/true}, {.tokens = 2});
    const Call pairs{.tokens = 7, .slots = 2, .input_by_token = true};
    CheckLinear({type, kCoding, 3, 50, {12, 12}, 0, /*own_forms=*/true}, pairs);
    Call handed = pairs;
    handed.hand_codes = true;
    for (const int inputs : {48, 50}) CheckLinear({type, kCoding, 3, inputs, {12, 12}}, handed);
  }
});

const Case kNeighbours("ANanAdapterHarmsNoOtherRow", [] {
  constexpr int kWidth = 32, kRank = 4;
  const RandomLayer layer({DType::kFloat16, Coding::kPlain, 1, kWidth, {kWidth}});
  const Table nan(kWidth, kRank, DType::kFloat16);
  const Table sound = Table(kWidth, kRank, DType::kFloat16).Randomize();
  const auto record = [](const Table& table) -> const LoraRecord* {
    return Upload<LoraRecord>({{table.rows().data, table.rows().data, kRank, 1}});
  };
  const std::vector<int32_t> adapters = {1, 0, -1, 0, 1};
  const Table x = Table(5, kWidth, DType::kFloat16).Randomize(), out(5, kWidth, DType::kFloat16);
  LinearArgs args{.weight = layer.weight(),
                  .rows = 5,
                  .x = x.rows(),
                  .lora = {.table = Upload<const LoraRecord*>({record(nan), record(sound)}),
                           .indices = Upload(adapters),
                           .long_runs = true,
                           .max_rank = kRank},
                  .product = {x.rows()},
                  .out = out.rows()};
  args.lora.scratch = Poisoned(ScratchBytes(args));
  Run(Shrink(args, ThreadStream()));
  Run(ExpandWithEpilogue(args, ThreadStream()));
  for (int i = 0; i < 5 * kWidth; ++i) {
    Check(std::isnan(out.At(i / kWidth, i % kWidth)) == (adapters[i / kWidth] == 0),
          "NaN is not where the adapter is");
  }
});

const Case kDequantize("DequantizeRestoresTheInputOrder", [] {
  for (const Coding coding : kWeightOnly) {
    for (const int group : {32, -1}) {
      const int inputs = group < 0 ? 75 : 1050;
      const RandomLayer layer({DType::kFloat16, coding, 1, inputs, {130, 5}, group});
      const Table out(135, inputs, DType::kFloat32, Layout::kAligned);
      Run(Dequantize(layer.weight(), out.rows(), ThreadStream()));
      std::vector<double> expected = layer.values(0);
      std::ranges::copy(layer.values(1), std::back_inserter(expected));
      out.ExpectClose(expected, DType::kFloat32);
    }
  }
});

void CheckEmbedding(const LayerSpec& spec) {
  constexpr int kFirst = 10, kRows = 30;
  const RandomLayer layer(spec);
  const std::vector<int32_t> adapters = RunsOfAdapters(kRows, std::ssize(spec.ranks));
  std::vector<int32_t> tokens(kRows);
  std::vector<double> expected;
  for (int row = 0; row < kRows; ++row) {
    const int token = Uniform(-5, spec.widths[0] + 5);
    tokens[row] = kFirst + token;
    const bool held = token >= 0 && token < spec.widths[0];
    for (const double value :
         held ? layer.Embed(token, adapters[row]) : std::vector<double>(spec.inputs)) {
      expected.push_back(3 * value);
    }
  }
  const Table out(kRows, spec.inputs, spec.type, Layout::kOdd);
  EmbedArgs args{
      layer.weight(), kRows, Upload(tokens), kFirst, layer.LoraFor(adapters, /*long_runs=*/true), 3,
      out.rows()};
  args.scratch = Poisoned(ScratchBytes(args));
  Run(Embed(args, ThreadStream()));
  out.ExpectClose(expected, spec.type);
}

const Case kEmbed("EmbeddingOnAShardOfTheTable", [] {
  for (const DType type : kFloatTypes) {
    CheckEmbedding({.type = type, .inputs = 1100, .widths = {21}});
    CheckEmbedding({type, Coding::kInt8, 1, 77, {21}, 32, false, {{1}, {130}, {7}, {}}, true});
    CheckEmbedding({type, Coding::kFloat4, 1, 77, {21}, 32});
  }
});

}  // namespace
}  // namespace loraplex::cuda::testing
