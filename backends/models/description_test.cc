// Checks what follows from a description. Whole families are compared with transformers under
// tests/.

#include <array>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/models/module_table.h"
#include "backends/models/read_description.h"
#include "common/status_testing.h"

namespace loraplex {
namespace {

using testing::HasSubstr;

absl::StatusOr<ModelDescription> Describe(std::string_view fields) {
  std::string folder = testing::TempDir() + "/XXXXXX";
  std::ofstream(std::filesystem::path(mkdtemp(folder.data())) / "config.json")
      << "{" << fields << "}";
  return ReadModelDescription(folder);
}

// Returns a small model of the family, whose config also has `more` fields.
absl::StatusOr<ModelDescription> DescribeSmall(std::string_view model_type,
                                               std::string_view more = "") {
  return Describe(absl::StrCat(R"("model_type": ")", model_type, R"(", "vocab_size": 300,
      "hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 12,
      "num_attention_heads": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8,
      "num_local_experts": 32)",
                               more.empty() ? "" : ", ", more));
}

TEST(ReadDescriptionTest, WhatIsNotComputedIsRefusedByName) {
  for (const auto& [model_type, field, value] : std::vector<std::array<const char*, 3>>{
           {"qwen3_5_text", "full_attention_interval", "0"},
           {"qwen3_5_text", "layer_types", R"(["sliding_attention"])"},
           {"qwen3_5_text", "attn_output_gate", "false"},
           {"qwen3_5_text", "output_gate_type", R"("sigmoid")"},
           {"qwen3_5_text", "hidden_act", R"("gelu_pytorch_tanh")"},
           {"qwen3_5_text", "linear_num_value_heads", "24"},
           {"qwen3_5_text", "partial_rotary_factor", "0.1"},
           {"qwen3_5_text", "per_layer_config", R"({"3": {"head_dim": 8}})"},
           {"qwen3_5_moe_text", "norm_topk_prob", "false"},
           {"qwen3_next", "linear_num_value_heads", "4096"},
           {"qwen3_next", "linear_key_head_dim", "2000000000"},
           {"gemma4_text", "use_bidirectional_attention", R"("all")"},
           {"gemma4_text", "per_layer_config", R"({"05": {"intermediate_size": 8}})"},
           {"gemma4_text", "per_layer_config", R"({"12": {"head_dim": 8}})"},
           {"gemma4_text", "num_kv_shared_layers", "7"},
           {"gemma4_text", "vocab_size_per_layer_input", "299"},
           {"gemma4_text", "rope_parameters", R"({"rope_theta": 100})"},
           {"gpt_oss", "swiglu_limit", "10"},
           {"deepseek_v3", "scoring_func", R"("softmax")"},
           {"deepseek_v3", "n_group", "32"},
           {"deepseek_v3", "topk_group", "9"},
           {"deepseek_v3", "num_experts_per_tok", "17"},
           {"deepseek_v3", "kv_lora_rank", "2000000000"},
           {"deepseek_v3", "num_key_value_heads", "2"},
           {"glm4_moe_lite", "mlp_layer_types", R"(["dense"])"}}) {
    SCOPED_TRACE(absl::StrCat(model_type, " ", field));
    EXPECT_OK(DescribeSmall(model_type).status());
    EXPECT_THAT(
        DescribeSmall(model_type, absl::StrCat("\"", field, "\": ", value)).status().message(),
        HasSubstr(absl::StrCat("config.json: ", field)));
  }
}

TEST(ReadDescriptionTest, AModelNeedsALayerThatKeepsKv) {
  EXPECT_THAT(DescribeSmall("qwen3_5_text", R"("full_attention_interval": 13)").status().message(),
              HasSubstr("at least one layer attention"));
}

TEST(ReadDescriptionTest, NullRopeParametersAreTheFamilysOwn) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model,
                       DescribeSmall("gpt_oss", R"("rope_parameters": null)"));
  EXPECT_GT(model.blocks[0].rotary()->amplitude, 1);
}

TEST(ModuleTableTest, NoScaleIsFoldedThroughANormOrAClamp) {
  for (const auto& [model_type, module] :
       {std::pair("gemma4_text", "model.layers.0.self_attn.o_proj"),
        {"gpt_oss", "model.layers.0.mlp.experts.3.down_proj"}}) {
    ASSERT_OK_AND_ASSIGN(const ModelDescription model, DescribeSmall(model_type));
    EXPECT_EQ(ListModules(model).at(module).feeder.module, "");
  }
}

TEST(ModuleTableTest, ALayerThatSharesKvHasOnlyQueries) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model,
                       DescribeSmall("gemma4_text", R"("num_kv_shared_layers": 2)"));
  const ModuleTable modules = ListModules(model);
  EXPECT_TRUE(modules.contains("model.layers.9.self_attn.k_proj"));
  EXPECT_TRUE(modules.contains("model.layers.10.self_attn.q_proj"));
  EXPECT_FALSE(modules.contains("model.layers.10.self_attn.k_proj"));
  EXPECT_EQ(model.names.TowerOf("model.language_model.layers.10.self_attn.k_proj.weight"),
            "layers.10.self_attn.k_proj");
}

TEST(ModuleTableTest, ANormAfterABranchFeedsNothing) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model, Describe(R"("model_type": "gemma3_text")"));
  const ModuleTable modules = ListModules(model);
  EXPECT_EQ(modules.at("model.layers.0.mlp.up_proj").feeder.module,
            "model.layers.0.pre_feedforward_layernorm");
  for (const auto& [name, module] : modules) {
    EXPECT_THAT(module.feeder.module, testing::Not(HasSubstr(".post_"))) << name;
  }
}

TEST(ModuleNamesTest, EveryWrappingLeadsToOneName) {
  ASSERT_OK_AND_ASSIGN(const ModelDescription model, Describe(R"("model_type": "gemma3")"));
  const ModuleNames& names = model.names;
  for (const char* body : {"model", "model.language_model", "language_model.model"}) {
    const std::string path = absl::StrCat(body, ".layers.3.mlp.up_proj");
    EXPECT_EQ(names.Canonical(path), "model.layers.3.mlp.up_proj");
    EXPECT_EQ(names.Rewrap("model.layers.3.mlp.up_proj", names.WrappingOf(path)), path);
  }
  EXPECT_EQ(names.Canonical("language_model.lm_head.weight"), "lm_head.weight");
  EXPECT_EQ(names.Canonical("model.language_models.norm"), "model.language_models.norm");
  EXPECT_EQ(names.TowerOf("model.vision_tower.encoder.layers.0.mlp.fc1"), "vision_tower");
  EXPECT_EQ(names.TowerOf("model.layers.0.vision_tower"), "");
}

}  // namespace

}  // namespace loraplex
