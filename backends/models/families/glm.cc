// GLM-4.5 and its successors have DeepSeek's experts, and ordinary attention that turns half of
// each head. GLM-4.7-Flash has DeepSeek's attention too.

#include <string>

#include "backends/models/families/deepseek.h"
#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

BlockSpec Block(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  AttentionSpec attention = layer.UnrotatedAttention(fields.Flag("attention_bias"));
  attention.output.bias = false;
  attention.rotary = ReadPartialRope(fields, attention.head_dim);
  if (fields.Flag("use_qk_norm")) {
    attention.query_norm = layer.Norm("self_attn.q_norm", attention.head_dim);
    attention.key_norm = layer.Norm("self_attn.k_norm", attention.head_dim);
  }
  return layer.PreNormBlock(attention, DeepseekFeedForward(layer, IsAmongFirstDense(layer)));
}

bool IsListedAsDense(const LayerParts& layer) {
  constexpr char kTypes[] = "mlp_layer_types";
  if (!layer.fields().Has(kTypes)) return layer.index() == 0;
  const std::string type = layer.EntryIn(kTypes);
  if (type != "dense" && type != "sparse") {
    layer.fields().Fail(kTypes, "must give each layer dense or sparse");
  }
  return type == "dense";
}

BlockSpec LiteBlock(const LayerParts& layer) {
  return layer.PreNormBlock(DeepseekAttention(layer),
                            DeepseekFeedForward(layer, IsListedAsDense(layer)));
}

}  // namespace

extern const Family kGlm4Moe{
    .model_type = "glm4_moe",
    .architecture = "Glm4MoeForCausalLM",
    .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1,
        "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 8,
        "norm_topk_prob": true, "routed_scaling_factor": 1})",
    .describe_block = Block,
    .amend_model = AmendDeepseek};

extern const Family kGlm4MoeLite{
    .model_type = "glm4_moe_lite",
    .architecture = "Glm4MoeLiteForCausalLM",
    .defaults = R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "kv_lora_rank": 512,
        "q_lora_rank": 768, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "rope_interleave": true, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
        "num_experts_per_tok": 4, "norm_topk_prob": true, "routed_scaling_factor": 1.8})",
    .describe_block = LiteBlock,
    .amend_model = AmendDeepseek};

}  // namespace loraplex
