// gpt-oss has a sink in each attention head, a window in every other layer, and biases everywhere.
// Its experts clamp their activation, and store their gate's and up projection's rows in turns.

#include <vector>

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

constexpr char kGateUp[] = "gate_up_proj";

// Its softmax over the top k is the renormalized softmax over all.
MoeSpec Mixture(const LayerParts& layer) {
  if (layer.fields().Number("swiglu_limit", kClampedGluLimit) != kClampedGluLimit) {
    layer.fields().Fail("swiglu_limit", "must be 7");
  }
  MoeSpec moe = layer.Mixture({.width = "intermediate_size"});
  moe.router.module = layer.Name("mlp.router");
  moe.router.bias = true;
  MlpSpec& expert = moe.expert;
  const std::vector<LinearSpec> halves =
      layer.Interleaved(kGateUp, expert.width(), {1, 1}, /*bias=*/true);
  expert.gate = halves[0];
  expert.up = halves[1];
  // An expert's modules are named from within the expert.
  expert.gate.module = expert.up.module = kGateUp;
  expert.gate.name_as_part = "gate_proj";
  expert.up.name_as_part = "up_proj";
  expert.down.bias = true;
  expert.activation = Activation::kClampedSwiGlu;
  return moe;
}

BlockSpec Block(const LayerParts& layer) {
  AttentionSpec attention = layer.Attention(layer.fields().Flag("attention_bias"));
  attention.scores.window = layer.Window(layer.Slides(layer.index() % 2 == 0));
  attention.sinks = {layer.Name("self_attn.sinks"), {attention.heads}};
  return layer.PreNormBlock(attention, Mixture(layer));
}

void Amend(const ConfigFields&, ModelDescription& model) {
  ModuleNames::Experts& experts = model.names.experts;
  experts.gate = experts.up = kGateUp;
  experts.transposed_stacks = true;
  // Unsloth keeps the router's weight in a module of its own.
  model.names.renames = {{".router.linear.", ".router."}};
  model.habits.unsloth_groups_by_expert = true;
}

}  // namespace

extern const Family kGptOss{
    .model_type = "gpt_oss",
    .architecture = "GptOssForCausalLM",
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "sliding_window": 128, "attention_bias": true,
        "num_experts_per_tok": 4, "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096}})",
    .describe_block = Block,
    .amend_model = Amend};

}  // namespace loraplex
