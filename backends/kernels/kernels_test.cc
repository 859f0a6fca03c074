// Checks the reference kernels, the tuned ones on every instruction set at hand, and those for a
// GPU, in every dtype, against the same formulas in double precision.

#include "backends/kernels/kernels.h"

#include <array>
#include <atomic>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/full.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/randperm.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/tensor.h"
#include "ATen/ops/zeros.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "backends/kernels/cuda/torch/cuda_kernels.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/cuda/torch/mirrored_kernels.h"
#include "backends/kernels/reference/reference_kernels.h"
#include "gtest/gtest.h"
#include "hwy/highway.h"

namespace loraplex {
namespace {

constexpr int64_t kReference = 0, kCuda = -1, kReferenceOnGpu = -2;

struct Variant {
  int64_t target;  // One of Highway's, or of those above.
  at::ScalarType dtype;
};

std::vector<Variant> Variants(const std::vector<int64_t>& targets) {
  std::vector<Variant> variants;
  for (const int64_t target : targets) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      variants.push_back({target, dtype});
    }
  }
  return variants;
}

std::string NameOf(const testing::TestParamInfo<Variant>& info) {
  const int64_t target = info.param.target;
  const char* name = target > 0 ? hwy::TargetName(target) : target == kCuda ? "CUDA" : "ATen";
  return std::string(name) + "_" + at::toString(info.param.dtype);
}

at::Tensor Exact(const at::Tensor& tensor) { return tensor.to(at::kDouble); }
at::Tensor Ints(const std::vector<int32_t>& values) { return at::tensor(values, at::kInt); }
at::Tensor Silu(const at::Tensor& x) { return x.mul(x.sigmoid()); }
at::Tensor Gelu(const at::Tensor& x) {
  return x.add(x.pow(3), 0.044715).mul(std::sqrt(2 / std::numbers::pi)).tanh().add(1).mul(x).div(2);
}

// A weight with adapters, both as plain tensors and packed.
struct Layer {
  std::vector<at::Tensor> matrices;
  std::unique_ptr<Weight> weight;
  // By adapter, then matrix. `a` is undefined where the adapter leaves the matrix alone.
  std::vector<std::vector<LoraMatrices>> lora;
  std::vector<PackedLora> packed;
  std::vector<std::vector<LoraRecord>> records;
  std::vector<const LoraRecord*> table;

  // One row of x W^T + LoRA, in double precision.
  at::Tensor Project(const at::Tensor& x, int64_t expert, int32_t adapter) const {
    std::vector<at::Tensor> parts;
    for (int64_t i = expert * weight->parts(); i < (expert + 1) * weight->parts(); ++i) {
      parts.push_back(Exact(matrices[i]).mv(Exact(x)));
      if (adapter < 0 || !lora[adapter][i].a.defined()) continue;
      const LoraMatrices& change = lora[adapter][i];
      parts.back().add_(Exact(change.b).mv(Exact(change.a).mv(Exact(x))), change.scale);
    }
    return at::cat(parts);
  }
};

class KernelsTest : public testing::TestWithParam<Variant> {
 protected:
  KernelsTest() {
    hwy::SetSupportedTargetsForTest(tuned() ? GetParam().target : 0);
    kernels_ = NewKernels(3);
  }
  ~KernelsTest() override { hwy::SetSupportedTargetsForTest(0); }

  void SetUp() override {
    if (kernels_ == nullptr) GTEST_SKIP() << "no GPU";
  }

  // For the CPU.
  static bool tuned() { return GetParam().target > 0; }
  static at::ScalarType dtype() { return GetParam().dtype; }

  static std::unique_ptr<Kernels> NewKernels(int threads, bool float8_kv = false) {
    if (tuned()) return NewCpuKernels(dtype(), threads, float8_kv);
    if (GetParam().target == kReference)
      return std::make_unique<ReferenceKernels>(at::kCPU, dtype(), float8_kv);
    return NewMirroredKernels(dtype(), /*reference=*/GetParam().target == kReferenceOnGpu,
                              float8_kv);
  }

  at::Tensor Normal(at::IntArrayRef sizes, at::TensorOptions options, double deviation = 1) {
    return at::randn(sizes, generator_).mul(deviation).to(options);
  }
  // A view with a stride that is not its width.
  at::Tensor Activations(int64_t rows, int64_t width) {
    return Normal({rows, width + 3}, kernels_->activations()).narrow(1, 1, width);
  }
  at::Tensor Poisoned(int64_t rows, int64_t width) { return Activations(rows, width).fill_(NAN); }

  // A few roundings of the output's dtype, relative to the largest value. The tuned kernels compute
  // in float32 whatever the weights' dtype.
  static void ExpectClose(const at::Tensor& actual, const at::Tensor& expected) {
    const at::ScalarType rounding = tuned() ? at::kFloat : dtype();
    const double tolerance = rounding == at::kFloat ? 1e-5 : rounding == at::kHalf ? 2e-3 : 1.6e-2;
    ASSERT_EQ(actual.sizes(), expected.sizes());
    EXPECT_LE(Exact(actual).sub(expected).abs().max().item<double>(),
              tolerance * expected.abs().max().item<double>());
  }

  // ranks[adapter][part], the same for every expert.
  Layer NewLayer(int64_t experts, int64_t inputs, const std::vector<int64_t>& widths,
                 const std::vector<std::vector<int64_t>>& ranks, bool embedding = false) {
    Layer layer;
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (const int64_t width : widths) {
        layer.matrices.push_back(Normal({width, inputs}, dtype(), 1 / std::sqrt(inputs)));
      }
    }
    std::vector<Matrix> plain(layer.matrices.size());
    for (size_t i = 0; i < plain.size(); ++i) plain[i].values = layer.matrices[i];
    layer.weight = kernels_->PackWeight(plain, std::ssize(widths));
    for (const std::vector<int64_t>& rank_of_part : ranks) {
      std::vector<LoraMatrices>& lora = layer.lora.emplace_back(layer.matrices.size());
      std::vector<LoraRecord>& records = layer.records.emplace_back(layer.matrices.size());
      for (size_t i = 0; i < lora.size(); ++i) {
        const int64_t rank = rank_of_part[i % widths.size()];
        const int64_t width = widths[i % widths.size()];
        if (rank == 0) continue;
        lora[i] = {embedding ? Normal({width, rank}, dtype())
                             : Normal({rank, inputs}, dtype(), 1 / std::sqrt(inputs)),
                   Normal({embedding ? inputs : width, rank}, dtype(), 1 / std::sqrt(rank)), 0.75f};
        records[i] = layer.packed.emplace_back(kernels_->PackLora({&lora[i], 1})).records[0];
      }
      layer.table.push_back(records.data());
    }
    return layer;
  }

  // Gives the layer random codes of type `codes`, in uneven groups whose inputs are out of order in
  // every second matrix, with scales in each dtype in turn.
  void QuantizeWeights(Layer& layer, at::ScalarType codes) {
    std::vector<Matrix> matrices;
    for (at::Tensor& exact : layer.matrices) {
      const auto draw = [&](at::IntArrayRef sizes) {
        if (codes == at::kFloat8_e4m3fn)
          return Normal(sizes, at::kFloat, 4).pow(3).clamp(-448, 448).to(codes);
        return codes == at::kByte ? at::randint(16, sizes, generator_, codes)
                                  : at::randint(-128, 128, sizes, generator_, codes);
      };
      const at::ScalarType scale_type =
          std::array{at::kFloat, at::kHalf, at::kBFloat16}[matrices.size() % 3];
      Matrix matrix{
          .values = draw(exact.sizes()),
          .scales = Normal({exact.size(0), 4}, scale_type, codes == at::kByte ? 0.02 : 0.002),
          .groups = at::randint(4, {exact.size(1)}, generator_, at::kInt)};
      if (matrices.size() % 2 == 0) matrix.groups = std::get<0>(matrix.groups.sort());
      const auto by_input = [&](const at::Tensor& by_group) {
        return Exact(by_group).index_select(1, matrix.groups);
      };
      exact = Exact(matrix.values);
      if (codes != at::kFloat8_e4m3fn)
        exact.sub_(by_input(matrix.zeros = draw(matrix.scales.sizes())));
      exact.mul_(by_input(matrix.scales));
      matrices.push_back(matrix);
    }
    layer.weight = kernels_->PackWeight(matrices, layer.weight->parts());
  }

  // Gives the layer random int8 weights that take int8 inputs in steps of `input_scale`.
  void QuantizeForInt8Inputs(Layer& layer, float input_scale) {
    std::vector<Matrix> matrices;
    for (at::Tensor& exact : layer.matrices) {
      const Matrix& matrix = matrices.emplace_back(
          Matrix{.values = at::randint(-128, 128, exact.sizes(), generator_, at::kChar),
                 .scales = Normal({exact.size(0), 1}, at::kFloat, 0.002),
                 .input = {.enabled = true, .static_scale = input_scale}});
      exact = Exact(matrix.values).mul(matrix.scales);
    }
    layer.weight = kernels_->PackWeight(matrices, layer.weight->parts());
  }

  void ExpectGroupedLinear(int64_t inputs, int64_t outputs);
  void ExpectFloat8(int64_t inputs, const std::vector<int64_t>& widths, int64_t block);
  void ExpectExactInt8(int64_t inputs, int64_t outputs, int64_t rows);

  // Runs of 1 to 60 rows, with and without adapters, in both forms.
  struct Batch {
    std::vector<int32_t> indices;
    std::vector<RowSegment> segments;
  };
  static Batch MixedBatch() {
    Batch batch;
    for (const auto& [adapter, rows] :
         {std::pair(0, 1), {-1, 3}, {1, 60}, {2, 2}, {0, 7}, {-1, 1}, {2, 29}}) {
      if (adapter >= 0) {
        batch.segments.push_back({static_cast<int32_t>(batch.indices.size()), rows, adapter});
      }
      batch.indices.insert(batch.indices.end(), rows, adapter);
    }
    return batch;
  }

  at::Generator generator_ = at::detail::createCPUGenerator(7);
  std::unique_ptr<Kernels> kernels_;
};

const auto kTuned = testing::ValuesIn(Variants(hwy::SupportedAndGeneratedTargets()));
INSTANTIATE_TEST_SUITE_P(Tuned, KernelsTest, kTuned, NameOf);
INSTANTIATE_TEST_SUITE_P(Reference, KernelsTest, testing::ValuesIn(Variants({kReference})), NameOf);
INSTANTIATE_TEST_SUITE_P(Gpu, KernelsTest, testing::ValuesIn(Variants({kCuda, kReferenceOnGpu})),
                         NameOf);

TEST_P(KernelsTest, MergedLinearWithMixedRanksInBothForms) {
  const Layer layer = NewLayer(1, 75, {70, 13, 33}, {{1, 0, 5}, {16, 16, 16}, {0, 512, 3}});
  const Batch batch = MixedBatch();
  const int64_t rows = std::ssize(batch.indices);
  const at::Tensor x = Activations(rows, 75), residual = Activations(rows, 116);
  const at::Tensor bias = Normal({116}, at::kFloat), row_scale = Normal({rows}, at::kFloat);
  const at::Tensor expected = Exact(residual).clone();
  for (int64_t row = 0; row < rows; ++row) {
    expected[row].add_(layer.Project(x[row], 0, batch.indices[row]).add(bias).mul(row_scale[row]),
                       0.5);
  }
  for (const Adapters& adapters :
       {Adapters{.table = layer.table, .segments = batch.segments},
        Adapters{.table = layer.table, .indices = Ints(batch.indices)}}) {
    const at::Tensor out = residual.clone();
    kernels_->Linear({.x = x}, *layer.weight, adapters,
                     {.bias = bias, .row_scale = row_scale, .scale = 0.5, .residual = out}, out);
    ExpectClose(out, expected);
  }
}

TEST_P(KernelsTest, ActivationsComeAfterLoraAndBias) {
  const Layer merged = NewLayer(1, 40, {45, 45}, {{2, 9}, {4, 0}, {0, 4}});
  const Batch batch = MixedBatch();
  const int64_t rows = std::ssize(batch.indices);
  const Adapters adapters{.table = merged.table, .segments = batch.segments};
  const at::Tensor x = Activations(rows, 40), gate = Activations(rows, 90).mul(40);
  const at::Tensor bias = Normal({90}, at::kFloat);
  const at::Tensor y = at::zeros({rows, 90}, at::kDouble);
  for (int64_t row = 0; row < rows; ++row) {
    y[row].copy_(merged.Project(x[row], 0, batch.indices[row]).add(bias));
  }
  const auto run = [&](Activation activation, const at::Tensor& given_gate, int64_t width) {
    at::Tensor out = Poisoned(rows, width);
    kernels_->Linear({.x = x}, *merged.weight, adapters,
                     {.bias = bias, .activation = activation, .gate = given_gate}, out);
    return out;
  };
  ExpectClose(run(Activation::kSwiGlu, {}, 45), Silu(y.narrow(1, 0, 45)).mul(y.narrow(1, 45, 45)));
  ExpectClose(run(Activation::kSwiGlu, gate, 90), Silu(Exact(gate)).mul(y));
  ExpectClose(run(Activation::kGeGlu, {}, 45), Gelu(y.narrow(1, 0, 45)).mul(y.narrow(1, 45, 45)));
  ExpectClose(run(Activation::kGeGlu, gate, 90), Gelu(Exact(gate)).mul(y));
  ExpectClose(run(Activation::kSigmoid, {}, 90), y.sigmoid());
}

TEST_P(KernelsTest, GeGluOnEveryKindOfWeightAndOnExperts) {
  constexpr int64_t kRows = 6, kInputs = 48, kWidth = 64;
  const std::vector<int32_t> adapters = {0, 0, -1, 1, 1, 0};
  // Inputs in steps of 1/32 lose nothing as int8.
  const at::Tensor x = Activations(kRows, kInputs).mul_(32).round_().clamp_(-127, 127).div_(32);
  // kFloat leaves the weight as it is, and kInt stands for the integer product.
  for (const at::ScalarType codes :
       {at::kFloat, at::kChar, at::kByte, at::kFloat8_e4m3fn, at::kInt}) {
    for (const int64_t experts : {1, 3}) {
      SCOPED_TRACE(testing::Message() << codes << ", experts " << experts);
      Layer layer = NewLayer(experts, kInputs, {kWidth, kWidth}, {{2, 9}, {4, 0}});
      if (codes == at::kInt) {
        QuantizeForInt8Inputs(layer, 1.0f / 32);
      } else if (codes != at::kFloat) {
        QuantizeWeights(layer, codes);
      }
      const at::Tensor picked = at::randint(experts, {kRows, 1}, generator_, at::kInt);
      const at::Tensor out = at::full({kRows, kWidth}, NAN, kernels_->activations());
      kernels_->Linear({x, experts > 1 ? picked : at::Tensor()}, *layer.weight,
                       {.table = layer.table, .indices = Ints(adapters)},
                       {.activation = Activation::kGeGlu}, out);
      const at::Tensor y = at::zeros({kRows, 2 * kWidth}, at::kDouble);
      for (int64_t row = 0; row < kRows; ++row) {
        y[row].copy_(layer.Project(x[row], picked[row].item<int64_t>(), adapters[row]));
      }
      ExpectClose(out, Gelu(y.narrow(1, 0, kWidth)).mul(y.narrow(1, kWidth, kWidth)));
    }
  }
}

TEST_P(KernelsTest, PartsThatShareTheirAStoreItOnce) {
  Layer layer = NewLayer(1, 64, {32, 32}, {{8, 8}});
  const int64_t apart = kernels_->PackLora(layer.lora[0]).storage.nbytes();
  layer.lora[0][1].a = layer.lora[0][0].a;
  const PackedLora shared = kernels_->PackLora(layer.lora[0]);
  EXPECT_EQ(shared.storage.nbytes(), apart - layer.lora[0][0].a.nbytes());

  const LoraRecord* table[] = {shared.records.data()};
  const at::Tensor x = Activations(1, 64), out = Poisoned(1, 64);
  kernels_->Linear({.x = x}, *layer.weight, {.table = table, .indices = Ints({0})}, {}, out);
  ExpectClose(out[0], layer.Project(x[0], 0, 0));
}

TEST_P(KernelsTest, GainScalesNeitherOffsetNorBiasNorResidual) {
  const Layer layer = NewLayer(1, 30, {41, 41}, {{3, 0}});
  const at::Tensor gain = Normal({41}, at::kFloat), offset = Normal({41}, at::kFloat);
  std::vector<LoraMatrices> lora = layer.lora[0];
  lora[0].gain = gain;
  lora[0].offset = lora[1].offset = offset;
  const PackedLora packed = kernels_->PackLora(lora);
  const LoraRecord* table[] = {packed.records.data()};
  const at::Tensor x = Activations(2, 30), residual = Activations(2, 82), out = Poisoned(2, 82);
  const at::Tensor bias = Normal({82}, at::kFloat);
  kernels_->Linear({.x = x}, *layer.weight, {.table = table, .indices = Ints({0, -1})},
                   {.bias = bias, .residual = residual}, out);

  const at::Tensor changed = layer.Project(x[0], 0, 0);
  changed.narrow(0, 0, 41).mul_(gain);
  ExpectClose(out[0], changed.add(offset.repeat({2})).add(bias).add(residual[0]));
  ExpectClose(out[1], layer.Project(x[1], 0, -1).add(bias).add(residual[1]));
}

TEST_P(KernelsTest, ChainedRecordsAreAWeightedSum) {
  Layer layer = NewLayer(1, 30, {41, 20}, {{3, 6}, {9, 1}});
  for (int part = 0; part < 2; ++part) {
    layer.records[0][part].strength = 0.7;
    layer.records[1][part].strength = -0.5;
    layer.records[0][part].next = &layer.records[1][part];
  }
  const at::Tensor x = Activations(4, 30), out = Poisoned(4, 61);
  kernels_->Linear({.x = x}, *layer.weight, {.table = layer.table, .indices = Ints({0, 0, 0, 0})},
                   {}, out);
  for (int64_t row = 0; row < 4; ++row) {
    const auto with = [&](int32_t adapter) { return layer.Project(x[row], 0, adapter); };
    ExpectClose(out[row], with(-1).mul(0.8).add(with(0), 0.7).add(with(1), -0.5));
  }
}

void KernelsTest::ExpectGroupedLinear(int64_t inputs, int64_t outputs) {
  constexpr int64_t kFirstHeld = 1, kHeld = 2, kSlots = 3;
  const Layer layer = NewLayer(kHeld, inputs, {outputs}, {{3}, {8}, {0}});
  const Batch batch = MixedBatch();
  const int64_t tokens = std::ssize(batch.indices);
  const at::Tensor experts = at::randint(4, {tokens, kSlots}, generator_, at::kInt);
  const at::Tensor weights = Normal({tokens, kSlots}, at::kFloat);
  for (const int64_t pairs_per_input : {kSlots, int64_t{1}}) {
    const at::Tensor x = Activations(tokens * kSlots / pairs_per_input, inputs);
    const at::Tensor out = Poisoned(tokens * kSlots, outputs);
    kernels_->Linear({x, experts, kFirstHeld}, *layer.weight,
                     {.table = layer.table, .indices = Ints(batch.indices)}, {.row_scale = weights},
                     out);
    const at::Tensor expected = at::zeros(out.sizes(), at::kDouble);
    for (int64_t pair = 0; pair < tokens * kSlots; ++pair) {
      const int64_t held = experts.flatten()[pair].item<int64_t>() - kFirstHeld;
      if (held < 0 || held >= kHeld) continue;
      expected[pair].copy_(
          layer.Project(x[pair / pairs_per_input], held, batch.indices[pair / kSlots])
              .mul(weights.flatten()[pair]));
    }
    ExpectClose(out, expected);
  }
}

TEST_P(KernelsTest, GroupedLinearComputesHeldExpertsAndZeroesTheRest) {
  ExpectGroupedLinear(21, 35);
  // Sizes that a GPU leaves to a library.
  ExpectGroupedLinear(24, 40);
}

// `block` is the side of the weight's blocks of one scale, or 0 for a scale for each output. With
// the second, a GPU rounds the inputs too. LoRA reads them whole.
void KernelsTest::ExpectFloat8(int64_t inputs, const std::vector<int64_t>& widths, int64_t block) {
  const Batch batch = MixedBatch();
  const int64_t rows = std::ssize(batch.indices), groups = block > 0 ? inputs / block : 1;
  const at::Tensor of_inputs = at::arange(inputs, at::kInt).floor_divide(inputs / groups);
  Layer layer = NewLayer(1, inputs, widths, {{1, 0, 5}, {4, 4, 4}, {0, 0, 3}});
  std::vector<Matrix> matrices;
  for (at::Tensor& exact : layer.matrices) {
    const int64_t alike = std::max<int64_t>(block, 1);
    const Matrix& matrix = matrices.emplace_back(Matrix{
        .values = Normal(exact.sizes(), at::kFloat8_e4m3fn, 80),
        .scales =
            Normal({exact.size(0) / alike, groups}, at::kFloat, 1e-3).repeat_interleave(alike, 0),
        .groups = block > 0 ? of_inputs : at::Tensor()});
    exact = Exact(matrix.values).mul(matrix.scales.index_select(1, of_inputs));
  }
  // Each group peaks at the largest float8 times a power of two, so that its scale is exact.
  const at::Tensor scales =
      at::randint(-9, -6, {rows, groups}, generator_).exp2().index_select(1, of_inputs);
  const at::Tensor x = Activations(rows, inputs).mul_(60);
  x.slice(1, 7, inputs, inputs / groups).fill_(-448);
  const at::Tensor rounded = Exact(x.to(at::kFloat8_e4m3fn)).mul(scales);
  x.mul_(scales);

  for (const bool allowed : {false, true}) {
    for (Matrix& matrix : matrices) matrix.float8_inputs = allowed;
    layer.weight = kernels_->PackWeight(matrices, 3);
    const auto has_hardware = [&](const Gpu::Properties& card) {
      return block == 0 && card.multiplies_float8;
    };
    const bool rounds = allowed && GetParam().target == kCuda && dtype() != at::kFloat &&
                        has_hardware(Gpu::Open(0)->properties());
    const at::Tensor out = Poisoned(rows, widths[0] + widths[1] + widths[2]);
    const at::Tensor expected = at::zeros(out.sizes(), at::kDouble);
    kernels_->Linear({.x = x}, *layer.weight, {.table = layer.table, .segments = batch.segments},
                     {}, out);
    for (int64_t row = 0; row < rows; ++row) {
      expected[row].copy_(layer.Project(x[row], 0, batch.indices[row]));
      if (rounds) expected[row].add_(layer.Project(rounded[row].sub(x[row]), 0, -1));
    }
    ExpectClose(out, expected);
  }
}

TEST_P(KernelsTest, Float8InputsAreRoundedOnlyWhereAllowed) {
  ExpectFloat8(96, {144, 16, 32}, /*block=*/0);
  ExpectFloat8(512, {256, 128, 128}, /*block=*/128);
}

TEST_P(KernelsTest, WeightOnlyQuantizationUnderLora) {
  const Batch batch = MixedBatch();
  const int64_t rows = std::ssize(batch.indices);
  for (const at::ScalarType codes : {at::kChar, at::kByte, at::kFloat8_e4m3fn}) {
    Layer layer = NewLayer(1, 75, {70, 13, 33}, {{1, 0, 5}, {4, 4, 4}, {0, 0, 3}});
    QuantizeWeights(layer, codes);
    const at::Tensor x = Activations(rows, 75), out = Poisoned(rows, 116);
    kernels_->Linear({.x = x}, *layer.weight, {.table = layer.table, .segments = batch.segments},
                     {}, out);
    const at::Tensor expected = at::zeros(out.sizes(), at::kDouble);
    for (int64_t row = 0; row < rows; ++row)
      expected[row].copy_(layer.Project(x[row], 0, batch.indices[row]));
    ExpectClose(out, expected);
    if (tuned()) {
      const at::Tensor alone = Poisoned(1, 116);
      kernels_->Linear({.x = x.narrow(0, 9, 1)}, *layer.weight,
                       {.table = layer.table, .indices = Ints({batch.indices[9]})}, {}, alone);
      EXPECT_TRUE(alone[0].equal(out[9]));
    }

    Layer table = NewLayer(1, 75, {70}, {});
    QuantizeWeights(table, codes);
    const at::Tensor embedded = Poisoned(70, 75);
    kernels_->Embed(at::arange(70, at::kInt), *table.weight, 0, {}, 1, embedded);
    ExpectClose(embedded, table.matrices[0]);
  }
}

void KernelsTest::ExpectExactInt8(int64_t inputs, int64_t outputs, int64_t rows) {
  Matrix matrix{.values = at::randint(-128, 128, {outputs, inputs}, generator_, at::kChar),
                .scales = Normal({outputs, 1}, at::kFloat, 1e-3)};
  const at::Tensor x = Activations(rows, inputs);
  // The extremes, at which sums of byte products in 16 bits would saturate.
  matrix.values[0].fill_(-128);
  x[0].fill_(-9);
  x[1].zero_();
  for (const InputQuantization& form :
       {InputQuantization{true}, InputQuantization{true, Normal({inputs}, at::kFloat).exp()},
        InputQuantization{true, {}, 0.02, 100}}) {
    matrix.input = form;
    const std::unique_ptr<Weight> weight = kernels_->PackWeight({&matrix, 1}, 1);
    ASSERT_TRUE(weight->takes_int8());
    const at::Tensor smoothed =
        form.smooth.defined() ? x.to(at::kFloat).mul(form.smooth) : x.to(at::kFloat);
    const at::Tensor scales =
        form.static_scale > 0 ? at::full({rows, 1}, form.static_scale)
                              : smoothed.abs().amax(1, true).div(127).clamp_min(kLeastInt8Scale);
    const at::Tensor codes =
        smoothed.div(scales).round().add(form.static_zero).clamp(-128, 127).to(at::kLong);
    const at::Tensor sums = codes.sub(form.static_zero).mm(matrix.values.to(at::kLong).t());
    const at::Tensor expected = sums.to(at::kFloat).mul(scales.mul(matrix.scales.t()));

    LinearInput handed{
        .x = x, .codes = at::zeros(x.sizes(), at::kChar), .scales = at::zeros({rows})};
    kernels_->Quantize(x, *weight, handed.codes, handed.scales);
    EXPECT_TRUE(handed.codes.equal(codes.to(at::kChar)));
    // Only LoRA reads the plain input beside a handed one.
    handed.x = Poisoned(rows, inputs);
    for (const LinearInput& input : {handed, LinearInput{x}, LinearInput{x.narrow(0, 0, 1)}}) {
      const at::Tensor out = at::full({input.x.size(0), outputs}, NAN);
      kernels_->Linear(input, *weight, {}, {}, out);
      EXPECT_TRUE(out.equal(expected.narrow(0, 0, out.size(0))));
    }
    const at::Tensor out = at::zeros({rows, outputs});
    kernels_->Linear({handed.x}, *weight, {}, {}, out);
    EXPECT_TRUE(out.isnan().all().item<bool>());
  }
}

TEST_P(KernelsTest, Int8ProductsEqualTheIntegerResult) {
  ExpectExactInt8(1001, 45, 53);
  // Sizes that a GPU leaves to cuBLASLt.
  ExpectExactInt8(48, 24, 67);
}

TEST_P(KernelsTest, EachFinishedColumnIsReportedOnce) {
  const Layer layer = NewLayer(1, 9, {150}, {});
  for (const int64_t rows : {0, 5, 100}) {
    const at::Tensor out = Poisoned(rows, 150);
    std::vector<std::atomic<int>> reports(150);
    const ColumnsCallback done = [&](int64_t begin, int64_t end) {
      const bool written = out.slice(1, begin, end).isfinite().all().item<bool>();
      for (int64_t column = begin; column < end; ++column) reports[column] += written ? 1 : 2;
    };
    kernels_->Linear({.x = Activations(rows, 9)}, *layer.weight, {}, {.columns_done = &done}, out);
    EXPECT_EQ(std::count(reports.begin(), reports.end(), 1), 150) << rows;
  }
}

TEST_P(KernelsTest, EmbeddingWithLoraOnAShardOfTheTable) {
  constexpr int64_t kFirst = 10, kHeld = 41, kWidth = 77;
  const Layer layer = NewLayer(1, kWidth, {kHeld}, {{1}, {7}, {0}}, /*embedding=*/true);
  const Batch batch = MixedBatch();
  const int64_t rows = std::ssize(batch.indices);
  const at::Tensor tokens = at::randint(60, {rows}, generator_, at::kInt);
  const at::Tensor expected = at::zeros({rows, kWidth}, at::kDouble);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t token = tokens[row].item<int64_t>() - kFirst;
    if (token < 0 || token >= kHeld) continue;
    expected[row].copy_(layer.matrices[0][token]);
    if (batch.indices[row] != 0 && batch.indices[row] != 1) continue;
    const LoraMatrices& lora = layer.lora[batch.indices[row]][0];
    expected[row].add_(Exact(lora.b).mv(Exact(lora.a[token])), lora.scale);
  }
  for (const Adapters& adapters :
       {Adapters{.table = layer.table, .segments = batch.segments},
        Adapters{.table = layer.table, .indices = Ints(batch.indices)}}) {
    const at::Tensor out = Poisoned(rows, kWidth);
    kernels_->Embed(tokens, *layer.weight, kFirst, adapters, 3, out);
    ExpectClose(out, expected.mul(3));
  }
}

TEST_P(KernelsTest, RmsNormOfEachRunInPlace) {
  const at::Tensor x = Activations(40, 3 * 37), weight = Normal({37}, at::kFloat);
  const at::Tensor runs = Exact(x).unflatten(1, {3, 37});
  const at::Tensor expected = runs.div(runs.square().mean(2, true).add(0.25).sqrt()).mul(weight);
  kernels_->RmsNorm(x, weight, 0.25, x);
  ExpectClose(x, expected.flatten(1));
}

// Normalizes `x` in place, as ranks do that each hold the columns between two of `edges`.
void NormalizeInShares(Kernels& kernels, const at::Tensor& x, const at::Tensor& weight,
                       const std::vector<int64_t>& edges) {
  const int64_t ranks = std::ssize(edges) - 1;
  const at::Tensor squares = at::full({x.size(0), ranks}, NAN);
  const auto share = [&](const at::Tensor& all, int64_t rank) {
    return all.slice(-1, edges[rank], edges[rank + 1]);
  };
  for (int64_t rank = 0; rank < ranks; ++rank) {
    kernels.SumSquares(share(x, rank), squares.narrow(1, rank, 1));
  }
  for (int64_t rank = 0; rank < ranks; ++rank) {
    kernels.RmsNormOfShare(share(x, rank), squares.t(), x.size(1), share(weight, rank), 0.25);
  }
}

TEST_P(KernelsTest, SharesOfARowAreNormalizedAsTheWhole) {
  const at::Tensor weight = Normal({111}, at::kFloat);
  for (const std::vector<int64_t>& edges : {std::vector<int64_t>{0, 111}, {0, 37, 37, 111}}) {
    const at::Tensor x = Activations(20, 111);
    const at::Tensor expected =
        Exact(x).div(Exact(x).square().mean(1, true).add(0.25).sqrt()).mul(weight);
    NormalizeInShares(*kernels_, x, weight, edges);
    ExpectClose(x, expected);
  }
}

TEST_P(KernelsTest, SoftCapIsExactAtEverySizeAndKeepsFailures) {
  constexpr int64_t kWidth = 8300;
  for (const float cap : {30.0f, 50.0f}) {
    // Most lie around the cap, and some are twenty orders of magnitude away.
    const at::Tensor wide = Normal({3, kWidth + 2}, at::kFloat, 30);
    wide[1].mul_(Normal({kWidth + 2}, at::kFloat, 15).exp());
    const at::Tensor before = wide.clone(), logits = wide.narrow(1, 1, kWidth);
    logits[2].narrow(0, 0, 6).copy_(at::tensor({0.0f, 3e38f, -3e38f, NAN, INFINITY, -INFINITY}));
    const at::Tensor finite = logits.isfinite(), expected = Exact(logits).div(cap).tanh().mul(cap);
    kernels_->SoftCap(logits, cap);
    EXPECT_TRUE(logits.isnan().equal(finite.logical_not()));
    EXPECT_TRUE(Exact(logits).sub(expected).abs().le(expected.abs().mul(1e-6)).equal(finite));
    for (const int64_t outside : {0, -1}) {
      EXPECT_TRUE(wide.select(1, outside).equal(before.select(1, outside)));
    }
  }
}

TEST_P(KernelsTest, RouteAndSumPairs) {
  const at::Tensor logits = Normal({30, 11}, at::kFloat, 3);
  const auto [top, picked] = Exact(logits).topk(3, 1);
  const at::Tensor experts = at::full({30, 3}, -1, at::kInt), weights = at::full({30, 3}, NAN);
  kernels_->Route(logits, /*renormalize=*/true, experts, weights);
  EXPECT_TRUE(experts.equal(picked.to(at::kInt)));
  ExpectClose(weights, top.softmax(1));
  kernels_->Route(logits, /*renormalize=*/false, experts, weights);
  ExpectClose(weights, Exact(logits).softmax(1).gather(1, picked));
  kernels_->Route(logits.fill_(NAN), /*renormalize=*/true, experts.fill_(-1), weights);
  EXPECT_TRUE(experts.ge(0).logical_and(experts.lt(11)).all().item<bool>());

  const at::Tensor pairs = Activations(90, 19), out = Poisoned(30, 19);
  const at::Tensor sums = Exact(pairs).unflatten(0, {30, 3}).sum(1);
  kernels_->SumPairs(pairs, /*accumulate=*/false, out);
  ExpectClose(out, sums);
  kernels_->SumPairs(pairs, /*accumulate=*/true, out);
  ExpectClose(out, sums.mul(2));
}

// What a cache of 8-bit floats holds, by LibTorch's rounding, which does not saturate on its own.
at::Tensor InFloat8(const at::Tensor& values) {
  return Exact(values.to(at::kFloat).clamp(-448, 448).to(at::kFloat8_e4m3fn));
}

// Stores `keys` and `values`, [positions, kv_heads, head_dim], as they are.
void StoreSequence(Kernels& kernels, const at::Tensor& keys, const at::Tensor& values,
                   const std::vector<int32_t>& table, const KvCache& cache) {
  const auto length = static_cast<int32_t>(keys.size(0));
  StepPlan plan{.positions = std::vector<int32_t>(length),
                .sequences = {{0, length, 0}},
                .block_tables = {table}};
  std::iota(plan.positions.begin(), plan.positions.end(), 0);
  const at::Tensor angles = at::zeros({length, keys.size(2)});
  angles.narrow(1, 0, keys.size(2) / 2).fill_(1);
  // Without queries, the rows are short.
  const HeadShape shape{0, cache.shape.kv_heads, cache.shape.head_dim};
  kernels.RotateAndStore(at::cat({keys, values}, 1).flatten(1), {}, {angles}, plan,
                         {shape, cache.blocks});
}

// One sequence's attention in a layer of the second cache group.
struct Sequence {
  static constexpr int32_t kLength = 101;

  int64_t width() const { return (shape.heads + 2 * shape.kv_heads) * shape.head_dim; }

  // Views the columns of `turns` as a Rotation: the angles, and then a scale.
  Rotation RotationIn(const at::Tensor& turns) const {
    return {turns.narrow(1, 0, 2 * pairs), scaled ? turns.narrow(1, 2 * pairs, 1) : at::Tensor()};
  }

  // Attends in chunks of `chunk` rows, and rotates `qkv` in place. All blocks but the sequence's
  // own hold NaN, even the one that kNoBlock would name and those that the window has left behind.
  at::Tensor Attend(Kernels& kernels, const at::Tensor& qkv, const at::Tensor& bias,
                    const at::Tensor& turns, int32_t chunk) const {
    const at::Tensor blocks = kernels.NewKvCache(shape, 7).blocks;
    blocks.view(at::kByte).fill_(0xff);
    const KvCache cache{shape, blocks.slice(0, 1), /*group=*/1};
    std::vector<int32_t> table = {3, 4, 0, 5, 2};
    at::Tensor out = at::full({kLength, shape.heads * shape.head_dim}, NAN, kernels.activations());
    for (int32_t first = 0; first < kLength; first += chunk) {
      for (int64_t i = 1; rule.window > 0 && i * kKvBlockTokens <= first - rule.window + 1; ++i) {
        if (table[i] != kNoBlock) cache.blocks[table[i]].view(at::kByte).fill_(0xff);
        table[i] = kNoBlock;
      }
      const int32_t rows = std::min(chunk, kLength - first);
      StepPlan plan{.positions = std::vector<int32_t>(rows),
                    .sequences = {{0, rows, 1}},
                    .block_tables = {std::vector<int32_t>(table.size(), 1), table}};
      std::iota(plan.positions.begin(), plan.positions.end(), first);
      const auto own = [&](const at::Tensor& all) { return all.narrow(0, first, rows); };
      kernels.RotateAndStore(own(qkv), bias, RotationIn(own(turns)), plan, cache);
      kernels.Attend(own(qkv), plan, cache, rule, own(out));
    }
    return out;
  }

  // Returns the rotated `qkv`, in double precision.
  at::Tensor Rotated(const at::Tensor& qkv, const at::Tensor& turns) const {
    const at::Tensor heads = qkv.clone().unflatten(1, {-1, shape.head_dim});
    const at::Tensor turning = heads.narrow(1, 0, shape.heads + shape.kv_heads);
    for (int64_t i = 0; i < pairs; ++i) {
      const at::Tensor cos = turns.narrow(1, i, 1), sin = turns.narrow(1, pairs + i, 1);
      const at::Tensor a = turning.select(2, i).clone(), b = turning.select(2, pairs + i).clone();
      turning.select(2, i).copy_(a.mul(cos).sub(b.mul(sin)));
      turning.select(2, pairs + i).copy_(b.mul(cos).add(a.mul(sin)));
    }
    if (scaled) heads.narrow(1, 0, shape.heads).mul_(turns.select(1, 2 * pairs).view({-1, 1, 1}));
    return heads.flatten(1);
  }

  // Returns the attention of the queries in `qkv` over the keys and values in `stored`.
  at::Tensor Attended(const at::Tensor& qkv, const at::Tensor& stored) const {
    const at::Tensor age = at::arange(kLength).unsqueeze(1).sub(at::arange(kLength));
    const at::Tensor unseen = age.lt(0).logical_or(age.ge(rule.window > 0 ? rule.window : kLength));
    const auto head_of = [&](const at::Tensor& all, int64_t head) {
      return all.narrow(1, head * shape.head_dim, shape.head_dim);
    };
    std::vector<at::Tensor> heads;
    for (int64_t head = 0; head < shape.heads; ++head) {
      const int64_t key = shape.heads + (head + shape.first_in_group) / shape.group;
      at::Tensor scores = head_of(qkv, head).mm(head_of(stored, key).t()).mul(rule.scale);
      if (rule.softcap > 0) scores = scores.div(rule.softcap).tanh().mul(rule.softcap);
      heads.push_back(scores.masked_fill(unseen, -INFINITY)
                          .softmax(1)
                          .mm(head_of(stored, key + shape.kv_heads)));
    }
    return at::cat(heads, 1);
  }

  // The first KV head serves only two queries, as on a rank that starts in the middle of a group.
  HeadShape shape = {5, 2, 22, 3, 1};
  int64_t pairs = 11;
  bool scaled = false;
  ScoreRule rule = {.scale = 0.4};
  bool float8 = false;
};

constexpr Sequence kSequences[] = {
    {},
    {.rule = {1, 0.4}},
    {.rule = {40, 0.4}},
    {.float8 = true},
    {.pairs = 0, .scaled = true, .rule = {14, 0.4, 2}},
    {.pairs = 9, .rule = {0, 0.4, 50}},
    {.scaled = true},
    {.shape = {2, 1, 96, 2}, .pairs = 36, .rule = {40, 0.1, 1}},
    {.shape = {2, 1, 256, 2}, .pairs = 128, .rule = {40, 0.0625, 1}},
    {.shape = {2, 1, 256, 2}, .pairs = 32, .rule = {0, 0.0625}, .float8 = true}};

TEST_P(KernelsTest, RotaryAndPagedAttention) {
  for (const Sequence& sequence : kSequences) {
    SCOPED_TRACE(&sequence - kSequences);
    const at::Tensor qkv = Activations(Sequence::kLength, sequence.width());
    const at::Tensor bias = Normal({sequence.width()}, at::kFloat, 0.2);
    const at::Tensor turn = Normal({Sequence::kLength, sequence.pairs}, at::kFloat, 2);
    const at::Tensor scales = Normal({Sequence::kLength, 1}, at::kFloat, 0.2).add(1);
    const at::Tensor turns = at::cat({turn.cos(), turn.sin(), scales}, 1);
    const at::Tensor rotated = sequence.Rotated(Exact(qkv).add(bias), Exact(turns));
    // The chunks leave one row over, which attends as a decode does.
    const at::Tensor out = sequence.Attend(*NewKernels(3, sequence.float8), qkv, bias, turns, 50);
    ExpectClose(qkv, rotated);
    // From here on the inputs are the rotated values, rounded as the cache stores them.
    const at::Tensor stored = sequence.float8 ? InFloat8(qkv) : Exact(qkv.to(dtype()));
    ExpectClose(out, sequence.Attended(Exact(qkv), stored));
  }
}

TEST_P(KernelsTest, EachGroupAndSequenceKeepsItsOwnBlocks) {
  constexpr HeadShape kShape{1, 1, 16};
  const at::Tensor blocks = kernels_->NewKvCache(kShape, 6).blocks;
  blocks.view(at::kByte).fill_(0xff);
  const StepPlan plan{.positions = {0, 0},
                      .sequences = {{0, 1, 0}, {1, 1, 1}},
                      .block_tables = {{4, 1}, {0, 5}, {3, 2}}};
  std::vector<at::Tensor> inputs;
  for (int32_t group = 0; group < 3; ++group) {
    const at::Tensor& qkv = inputs.emplace_back(Activations(2, 48));
    if (group == 1) qkv[0].fill_(NAN);
    kernels_->RotateAndStore(qkv, {}, {at::zeros({2, 0})}, plan, {kShape, blocks, group});
  }
  for (int32_t group = 0; group < 3; ++group) {
    // A query that sees one position gives back its value.
    const at::Tensor out = Poisoned(2, 16), values = inputs[group].narrow(1, 32, 16).to(dtype());
    kernels_->Attend(inputs[group], plan, {kShape, blocks, group}, {.softcap = 30}, out);
    EXPECT_TRUE(Exact(out).allclose(Exact(values), 0, 0, /*equal_nan=*/true)) << group;
  }
}

TEST_P(KernelsTest, Float8CacheRoundsSaturatesAndKeepsNan) {
  constexpr HeadShape kShape{1, 1, 128};
  constexpr int32_t kRows = 512, kBlocks = kRows / kKvBlockTokens;
  const std::unique_ptr<Kernels> kernels = NewKernels(3, /*float8_kv=*/true);
  const KvCache cache = kernels->NewKvCache(kShape, kBlocks);
  EXPECT_EQ(cache.blocks.nbytes(), kRows * 2 * kShape.head_dim);
  std::vector<int32_t> table(kBlocks);
  std::iota(table.begin(), table.end(), 0);
  // A query that sees one position gives back its value.
  const auto stored = [&](const at::Tensor& values) {
    const auto rows = static_cast<int32_t>(values.size(0));
    const at::Tensor zeros = at::zeros(values.sizes(), values.options()), out = zeros.clone();
    StoreSequence(*kernels, zeros.unsqueeze(1), values.unsqueeze(1), table, cache);
    StepPlan plan{.positions = std::vector<int32_t>(rows),
                  .sequences = {{0, rows, 0}},
                  .block_tables = {table}};
    std::iota(plan.positions.begin(), plan.positions.end(), 0);
    kernels->Attend(zeros, plan, cache, {.window = 1}, out);
    return Exact(out);
  };
  // Every float16: all codes, the ties between them, and what lies beyond them.
  const at::Tensor all = at::arange(-32768, 32768)
                             .to(at::kShort)
                             .view(at::kHalf)
                             .to(kernels->activations())
                             .view({kRows, -1});
  all.masked_fill_(all.isnan(), 0);
  EXPECT_TRUE(stored(all).equal(InFloat8(all)));
  const at::Tensor broken = at::zeros({1, kShape.head_dim}, all.options());
  broken[0][5] = NAN;
  EXPECT_TRUE(stored(broken).isnan().equal(broken.isnan()));
}

TEST_P(KernelsTest, GreedySamplingAndLogprobs) {
  const at::Tensor logits = Normal({4, 1003}, at::kFloat, 3).sub(100);
  logits[0][1002] = logits[0][700] = -50;
  logits[2][1002] = NAN;
  logits[3][5] = INFINITY;
  const std::vector<HeadRow> rows = {
      {.logprob = true, .top_logprobs = 3}, {.token = 17, .logprob = true}, {}, {}};
  const std::vector<HeadResult> results =
      kernels_->Sample(logits, rows, {.positions = {0}}, Ints({0}));
  const at::Tensor expected = Exact(logits).log_softmax(1);

  EXPECT_TRUE(results[0].finite);
  EXPECT_EQ(results[0].token, 700);
  EXPECT_NEAR(results[0].logprob, expected[0][700].item<double>(), 1e-5);
  ASSERT_EQ(results[0].top.size(), 3);
  EXPECT_EQ(results[0].top[1].token, 1002);
  EXPECT_NEAR(results[0].top[2].logprob, std::get<0>(expected[0].topk(3))[2].item<double>(), 1e-5);
  EXPECT_EQ(results[1].token, 17);
  EXPECT_NEAR(results[1].logprob, expected[1][17].item<double>(), 1e-5);
  EXPECT_FALSE(results[2].finite);
  EXPECT_FALSE(results[3].finite);
}

TEST_P(KernelsTest, SamplesInvertTheFilteredDistribution) {
  // At temperature 2 these are the probabilities.
  const std::vector<double> shares = {0.05, 0.4, 0.02, 0.25, 0.1, 0.18};
  const at::Tensor logits =
      at::tensor(shares, at::kDouble).log().mul(2).to(at::kFloat).unsqueeze(0);
  for (auto [params, kept] :
       {std::pair<SamplingParams, std::vector<int32_t>>{{2}, {0, 1, 2, 3, 4, 5}},
        {{.temperature = 2, .top_k = 4}, {1, 3, 4, 5}},
        {{.temperature = 2, .top_p = 0.7}, {1, 3, 5}},
        {{.temperature = 2, .top_k = 3, .top_p = 0.7}, {1, 3}},
        {{.temperature = 2, .top_p = 1e-9}, {1}},
        {{.temperature = 2, .min_p = 0.1}, {0, 1, 3, 4, 5}}}) {
    double total = 0;
    for (const int32_t token : kept) total += shares[token];
    for (int32_t position = 0; position < 50; ++position) {
      params.seed = position % 3;
      double left = UniformDraw(params.seed, position) * total;
      const auto expected =
          std::ranges::find_if(kept, [&](int32_t t) { return (left -= shares[t]) < 0; });
      const HeadRow row{.sampling = params};
      EXPECT_EQ(kernels_->Sample(logits, {&row, 1}, {.positions = {position}}, Ints({0}))[0].token,
                *expected);
    }
  }
}

TEST_P(KernelsTest, TalliesChangeThePickAndNotItsLogprob) {
  const at::Tensor logits = at::tensor({4.0f, 3.0f, -1.0f, -1.5f}).unsqueeze(0);
  const auto pick = [&](const SamplingParams& params, const std::vector<TokenTally>& tallies,
                        bool own_token_is_an_output = false) {
    const HeadRow row{.sampling = params,
                      .logprob = true,
                      .tally_own_token = own_token_is_an_output,
                      .first_tally = 1,
                      .num_tallies = static_cast<int32_t>(tallies.size())};
    StepPlan plan{.positions = {0}, .tallies = {{.token = 3, .bias = 100}}};  // Another row's.
    plan.tallies.insert(plan.tallies.end(), tallies.begin(), tallies.end());
    const HeadResult result = kernels_->Sample(logits, {&row, 1}, plan, Ints({0}))[0];
    EXPECT_NEAR(result.logprob, logits.log_softmax(1)[0][result.token].item<float>(), 1e-5);
    return result.token;
  };
  EXPECT_EQ(pick({}, {{.token = 2, .bias = 5.5}}), 2);
  EXPECT_EQ(pick({.temperature = 1, .top_k = 1}, {{.token = 2, .bias = 5.5}}), 2);
  EXPECT_EQ(pick({.repetition_penalty = 1.3}, {{.token = 0, .in_prompt = 1}}), 0);
  EXPECT_EQ(pick({.repetition_penalty = 1.4}, {{.token = 0, .in_prompt = 1}}), 1);
  EXPECT_EQ(pick({.repetition_penalty = 2}, {{0, 0, 0, -9}, {1, 0, 0, -9}, {2, 0, 1}}), 3);
  EXPECT_EQ(pick({.repetition_penalty = 1e-40}, {{.token = 1, .outputs = 1}}), 1);
  EXPECT_EQ(pick({.presence_penalty = 2}, {{.token = 0, .in_prompt = 1}}), 0);
  EXPECT_EQ(pick({.presence_penalty = 0.9}, {{.token = 0, .outputs = 5}}, true), 0);
  EXPECT_EQ(pick({.presence_penalty = 1.1}, {}, true), 1);
  EXPECT_EQ(pick({.frequency_penalty = 0.4}, {{.token = 0, .outputs = 2}}), 0);
  EXPECT_EQ(pick({.frequency_penalty = 0.4}, {{.token = 0, .outputs = 2}}, true), 1);
}

struct GivenMasks final : StepMasks {
  const std::vector<TokenMask>& Wait() override { return masks; }
  std::vector<TokenMask> masks;
};

// A masked row must sample as a row does that has only the allowed tokens.
TEST_P(KernelsTest, AMaskChangesThePickAndNotItsLogprob) {
  constexpr int64_t kTokens = 2077;
  const at::Tensor logits = at::randn({1, kTokens}).mul(3).expand({3, kTokens}).contiguous();
  const float* const values = logits.data_ptr<float>();
  const auto masks = std::make_shared<GivenMasks>();
  // The mask is shorter than the vocabulary, and another row has a longer one.
  const auto mask = std::make_shared<TokenBits>(2000), longer = std::make_shared<TokenBits>(4000);
  std::vector<int32_t> allowed = {5, 31, 32, 700, 1023, 1024, 1999};
  std::vector<float> allowed_logits;
  for (const int32_t token : allowed) {
    mask->Set(token, true);
    allowed_logits.push_back(values[token]);
  }
  for (const int64_t token : {kTokens - 1, kTokens, kTokens + 50}) longer->Set(token, true);
  masks->masks = {longer, nullptr, mask};
  const at::Tensor few = at::tensor(allowed_logits).unsqueeze(0);

  for (SamplingParams params : {SamplingParams{},
                                {.temperature = 1e30},
                                {.temperature = 4, .top_k = 100},
                                {.temperature = 4, .top_k = 3},
                                {.temperature = 4, .top_p = 0.6},
                                {.temperature = 4, .min_p = 0.3}}) {
    for (params.seed = 0; params.seed < 3; ++params.seed) {
      const HeadRow rows[] = {{.sampling = params, .logprob = true, .num_tallies = 1, .mask = 2},
                              {.sampling = params, .mask = 0},
                              {.sampling = params, .mask = 1}};
      const StepPlan plan{.positions = {0}, .tallies = {{.token = 6, .bias = 100}}, .masks = masks};
      const std::vector<HeadResult> results = kernels_->Sample(logits, rows, plan, Ints({0}));
      const HeadRow plain{.sampling = params};
      const int32_t token =
          allowed[kernels_->Sample(few, {&plain, 1}, {.positions = {0}}, Ints({0}))[0].token];
      EXPECT_EQ(results[0].token, token);
      EXPECT_NEAR(results[0].logprob, logits.log_softmax(1)[0][token].item<float>(), 1e-4);
      EXPECT_EQ(results[1].token, kTokens - 1);
      EXPECT_TRUE(results[2].token >= 0 && results[2].token < kTokens);
    }
  }
}

TEST(CudaGraphTest, AReplayFollowsEachGroupsNewTable) {
  if (Gpu::Count() == 0) GTEST_SKIP() << "no GPU";
  constexpr HeadShape kShape{1, 1, 16};
  const std::unique_ptr<Gpu> gpu = Gpu::Open(0);
  gpu->Bind(Gpu::Stream::kMain);
  CudaKernels kernels(*gpu, at::kFloat, /*side_stream=*/false);
  const at::Tensor blocks = kernels.NewKvCache(kShape, 8).blocks.fill_(NAN);
  // Queries and keys stay zero, so attention is the mean of the values that it sees.
  const at::Tensor qkv = gpu->Empty({2, 2, 48}, at::kFloat).zero_(), values = qkv.narrow(2, 32, 16);
  const at::Tensor out = gpu->Empty({2, 2, 16}, at::kFloat),
                   squares = gpu->Empty({2, 1}, at::kFloat);
  const at::Tensor weight = gpu->Empty({16}, at::kFloat).fill_(1),
                   angles = gpu->Empty({2, 0}, at::kFloat);
  StepPlan plan{
      .positions = {0, 0}, .sequences = {{0, 1, 0}, {1, 1, 1}}, .block_tables = {{0, 1}, {2, 3}}};
  DevicePlan staged(*gpu, /*rows=*/5, /*groups=*/2, /*blocks_per_group=*/9);
  staged.Fill(*gpu, plan);
  const CudaKernels::PlanScope scope(kernels, staged);
  const std::unique_ptr<Gpu::Graph> graph = gpu->Capture([&] {
    for (const int32_t group : {0, 1}) {
      const KvCache cache{kShape, blocks, group};
      kernels.RotateAndStore(qkv[group], {}, {angles}, plan, cache);
      kernels.Attend(qkv[group], plan, cache, {.window = 2}, out[group]);
      kernels.SumSquares(out[group], squares);
      kernels.RmsNormOfShare(out[group], squares.t(), /*whole_width=*/32, weight, 0.25);
      kernels.SoftCap(out[group], 2);
    }
  });

  // Both sequences reach their second block, and then the first falls behind the window.
  at::Generator generator = at::detail::createCPUGenerator(7);
  at::Tensor before;
  plan.sequences[1].first_block = 2;
  plan.block_tables = {{0, 1, 2, 3}, {7, 6, 5, 4}};
  for (int32_t position = 0; position <= kKvBlockTokens + 1; ++position) {
    if (position > kKvBlockTokens) {
      plan.block_tables = {{kNoBlock, 1, kNoBlock, 3}, {kNoBlock, 6, kNoBlock, 4}};
    }
    plan.positions = {position, position};
    staged.Fill(*gpu, plan);
    const at::Tensor fresh = Exact(at::randn(values.sizes(), generator));
    values.copy_(fresh);
    graph->Replay();
    const at::Tensor mean = position == 0 ? fresh : fresh.add(before).div(2);
    const at::Tensor unit = mean.div(mean.square().sum(2, true).div(32).add(0.25).sqrt());
    EXPECT_TRUE(Exact(out.cpu()).allclose(unit.div(2).tanh().mul(2), 0, 1e-5)) << position;
    before = fresh;
  }
}

class SameBitsTest : public KernelsTest {};

INSTANTIATE_TEST_SUITE_P(Tuned, SameBitsTest, kTuned, NameOf);

TEST_P(SameBitsTest, LinearIgnoresNeighboursAndThreads) {
  const Layer layer = NewLayer(1, 203, {99, 99}, {{1, 0}, {16, 16}, {5, 130}});
  const Batch batch = MixedBatch();
  const int64_t rows = std::ssize(batch.indices);
  const at::Tensor x = Activations(rows, 203), together = Poisoned(rows, 99);
  const std::unique_ptr<Kernels> one_thread = NewKernels(1);
  for (const Activation activation : {Activation::kSwiGlu, Activation::kGeGlu}) {
    const Epilogue epilogue{.activation = activation};
    kernels_->Linear({.x = x}, *layer.weight, {.table = layer.table, .segments = batch.segments},
                     epilogue, together);
    for (const int64_t chunk : {1, 2, 3, 4, 5, 7, 16}) {
      const at::Tensor apart = Poisoned(rows, 99);
      for (int64_t first = 0; first < rows; first += chunk) {
        const auto own = [&](const at::Tensor& all) { return all.slice(0, first, first + chunk); };
        one_thread->Linear({.x = own(x)}, *layer.weight,
                           {.table = layer.table, .indices = own(Ints(batch.indices))}, epilogue,
                           own(apart));
      }
      EXPECT_TRUE(apart.equal(together)) << chunk;
    }
  }
}

TEST_P(SameBitsTest, AttentionIgnoresChunkingAndThreads) {
  for (const Sequence& sequence : kSequences) {
    SCOPED_TRACE(&sequence - kSequences);
    const at::Tensor qkv = Activations(Sequence::kLength, sequence.width());
    const at::Tensor turns = Normal({Sequence::kLength, 2 * sequence.pairs + 1}, at::kFloat);
    const auto attend = [&](int32_t chunk, int threads) {
      return sequence.Attend(*NewKernels(threads, sequence.float8), qkv.clone(), {}, turns, chunk);
    };
    const at::Tensor whole = attend(Sequence::kLength, 3);
    for (const int32_t chunk : {1, 5, 33}) EXPECT_TRUE(attend(chunk, 1).equal(whole)) << chunk;
  }
}

TEST_P(SameBitsTest, NormOfSharesAndSoftCapIgnoreNeighboursAndThreads) {
  const at::Tensor together = Activations(40, 111), apart = together.clone();
  const at::Tensor weight = Normal({111}, at::kFloat);
  const auto run = [&](Kernels& kernels, const at::Tensor& x) {
    NormalizeInShares(kernels, x, weight, {0, 37, 74, 111});
    kernels.SoftCap(x, 2);
  };
  run(*kernels_, together);
  const std::unique_ptr<Kernels> one_thread = NewKernels(1);
  for (const at::Tensor& row : apart.split(1)) run(*one_thread, row);
  EXPECT_TRUE(apart.equal(together));
}

TEST_P(SameBitsTest, TheOnlyShareIsNormalizedAsByRmsNorm) {
  const at::Tensor x = Activations(5, 111), whole = Poisoned(5, 111);
  const at::Tensor weight = Normal({111}, at::kFloat);
  kernels_->RmsNorm(x, weight, 0.25, whole);
  NormalizeInShares(*kernels_, x, weight, {0, 111});
  EXPECT_TRUE(x.equal(whole));
}

}  // namespace
}  // namespace loraplex
