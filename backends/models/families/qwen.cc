// Qwen2 is Llama with biases on q, k and v, and Qwen3 has a norm on each head of q and k instead.
// Each also comes as a mixture of experts, and Qwen2's has a shared expert.

#include "backends/models/families/qwen.h"

#include <algorithm>

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

int64_t Window(const LayerParts& layer, bool slides) {
  return layer.Window(slides && layer.fields().Flag("use_sliding_window"));
}

bool IsLate(const LayerParts& layer) {
  return layer.index() >= layer.fields().Count("max_window_layers", 28, 0);
}

AttentionSpec Qwen2Attention(const LayerParts& layer, bool bias, bool slides) {
  AttentionSpec attention = layer.Attention(bias);
  attention.output.bias = false;
  attention.scores.window = Window(layer, slides);
  return attention;
}

AttentionSpec Qwen3Attention(const LayerParts& layer, bool slides) {
  AttentionSpec attention = layer.Attention(layer.fields().Flag("attention_bias"));
  attention.query_norm = layer.Norm("self_attn.q_norm", attention.head_dim);
  attention.key_norm = layer.Norm("self_attn.k_norm", attention.head_dim);
  attention.scores.window = Window(layer, slides);
  return attention;
}

BlockSpec Qwen2Block(const LayerParts& layer) {
  return layer.PreNormBlock(Qwen2Attention(layer, /*bias=*/true, layer.Slides(IsLate(layer))),
                            layer.Mlp());
}

BlockSpec Qwen3Block(const LayerParts& layer) {
  return layer.PreNormBlock(Qwen3Attention(layer, layer.Slides(IsLate(layer))), layer.Mlp());
}

BlockSpec Qwen2MoeBlock(const LayerParts& layer) {
  const bool slides = layer.Slides(layer.index() % 2 == 0 && !IsLate(layer));
  return layer.PreNormBlock(Qwen2Attention(layer, layer.fields().Flag("qkv_bias", true), slides),
                            QwenMixture(layer, /*has_shared_expert=*/true));
}

BlockSpec Qwen3MoeBlock(const LayerParts& layer) {
  return layer.PreNormBlock(Qwen3Attention(layer, /*slides=*/true),
                            QwenMixture(layer, /*has_shared_expert=*/false));
}

void AmendQwen3Moe(const ConfigFields&, ModelDescription& model) {
  model.habits.unsloth_groups_by_expert = true;
}

}  // namespace

FeedForwardSpec QwenMixture(const LayerParts& layer, bool has_shared_expert) {
  const ConfigFields& fields = layer.fields();
  if (std::ranges::count(fields.Indices("mlp_only_layers"), layer.index()) > 0 ||
      (layer.index() + 1) % fields.Count("decoder_sparse_step", 1) != 0) {
    return layer.Mlp();
  }
  MoeSpec moe = layer.Mixture({.width = "moe_intermediate_size"});
  moe.route.renormalize = fields.Flag("norm_topk_prob");
  if (!has_shared_expert) return moe;
  moe.shared = layer.Mlp("mlp.shared_expert", fields.Count("shared_expert_intermediate_size"));
  moe.shared_gate = {layer.Name("mlp.shared_expert_gate"), 1, layer.hidden(), false,
                     ModuleRole::kRouter};
  return moe;
}

extern const Family kQwen2{
    .model_type = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .defaults = R"({"num_key_value_heads": 32, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "sliding_window": 4096})",
    .describe_block = Qwen2Block};

extern const Family kQwen3{
    .model_type = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "sliding_window": 4096})",
    .describe_block = Qwen3Block};

extern const Family kQwen2Moe{
    .model_type = "qwen2_moe",
    .architecture = "Qwen2MoeForCausalLM",
    .defaults = R"({"num_key_value_heads": 16, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "sliding_window": 4096})",
    .describe_block = Qwen2MoeBlock};

extern const Family kQwen3Moe{
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "sliding_window": 4096})",
    .describe_block = Qwen3MoeBlock,
    .amend_model = AmendQwen3Moe};

}  // namespace loraplex
