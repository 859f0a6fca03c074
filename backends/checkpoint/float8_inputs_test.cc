// Which matrices let the kernels round their inputs to FP8. No answer on the CPU shows it.

#include <filesystem>
#include <fstream>
#include <string>

#include "ATen/ops/ones.h"
#include "absl/strings/str_cat.h"
#include "backends/checkpoint/module_names.h"
#include "backends/checkpoint/quantization_config.h"
#include "backends/checkpoint/quantizer.h"
#include "common/status_testing.h"

namespace loraplex {
namespace {

constexpr char kModule[] = "model.layers.0.mlp.up_proj";

bool AllowedByConfig(const std::string& fields) {
  const std::filesystem::path folder = testing::TempDir();
  std::ofstream(folder / "config.json") << R"({"quantization_config": {)" << fields << "}}";
  const auto scheme = QuantizationConfig::Read(folder).value().SchemeOf(kModule).value();
  return scheme.has_value() && scheme->float8_inputs;
}

std::string CompressedTensors(const std::string& inputs) {
  return absl::StrCat(R"("quant_method": "compressed-tensors", "format": "float-quantized",
      "config_groups": {"all": {"targets": ["Linear"],
          "weights": {"type": "float", "strategy": "channel"}, "input_activations": )",
                      inputs, "}}");
}

TEST(Float8Inputs, NeedAConfigThatQuantizesActivations) {
  EXPECT_TRUE(AllowedByConfig(R"("quant_method": "fp8", "activation_scheme": "dynamic")"));
  EXPECT_TRUE(AllowedByConfig(CompressedTensors(R"({"type": "float", "dynamic": true})")));
  EXPECT_FALSE(AllowedByConfig(CompressedTensors("null")));
}

TEST(Float8Inputs, ComeWithQuantizingAtLoadButNotForTheHead) {
  const Quantizer quantizer(Quantizer::Scheme::kFloat8, /*tied=*/false, /*peaks=*/nullptr);
  Matrix projection{at::ones({2, 4})}, head = projection;
  ASSERT_OK(quantizer.Apply({kModule}, {&projection, 1}));
  EXPECT_TRUE(projection.float8_inputs);
  EXPECT_EQ(projection.values.scalar_type(), at::kFloat8_e4m3fn);
  ASSERT_OK(quantizer.Apply({kHeadModule}, {&head, 1}));
  EXPECT_FALSE(head.float8_inputs);
  EXPECT_EQ(head.values.scalar_type(), at::kChar);
}

}  // namespace
}  // namespace loraplex
