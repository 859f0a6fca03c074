// Granite is Llama with four multipliers. GraniteMoe has a mixture of experts in every layer.
// GraniteMoeHybrid has a fused MLP in every layer, and may have experts beside it.

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

AttentionSpec Attention(const LayerParts& layer, bool rotates = true) {
  const bool bias = layer.fields().Flag("attention_bias");
  AttentionSpec attention = rotates ? layer.Attention(bias) : layer.UnrotatedAttention(bias);
  attention.scores.scale = static_cast<float>(layer.fields().Positive("attention_multiplier", 1));
  return attention;
}

BlockSpec DenseBlock(const LayerParts& layer) {
  return layer.PreNormBlock(Attention(layer), layer.Mlp(layer.fields().Flag("mlp_bias")));
}

// Its softmax over the top k is the renormalized softmax over all.
BlockSpec MoeBlock(const LayerParts& layer) {
  return layer.PreNormBlock(Attention(layer), layer.Mixture({.width = "intermediate_size"}));
}

BlockSpec HybridBlock(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  const char* const key = fields.Has("layers_block_type") ? "layers_block_type" : "layer_types";
  const std::string type = layer.EntryIn(key);
  if (type != "attention" && type != "full_attention") {
    fields.Fail(key, "must give each layer attention; Mamba layers are not supported");
  }
  const AttentionSpec attention =
      Attention(layer, fields.Text("position_embedding_type") == "rope");
  const MlpSpec shared = layer.FusedMlp("shared_mlp.input_linear", "shared_mlp.output_linear",
                                        fields.Count("shared_intermediate_size"));
  if (fields.Count("num_local_experts", std::nullopt, 0) == 0) {
    return layer.PreNormBlock(attention, shared);
  }
  MoeSpec moe = layer.Mixture({.width = "intermediate_size"});
  moe.shared = shared;
  return layer.PreNormBlock(attention, moe);
}

void Amend(const ConfigFields& fields, ModelDescription& model) {
  model.residual_scale = static_cast<float>(fields.Number("residual_multiplier", 1));
  model.vocabulary.embedding_scale = static_cast<float>(fields.Number("embedding_multiplier", 1));
  model.vocabulary.logits_scale = static_cast<float>(1 / fields.Positive("logits_scaling", 1));
}

void AmendWithExperts(const ConfigFields& fields, ModelDescription& model) {
  Amend(fields, model);
  model.names.renames = {{".block_sparse_moe.router.layer.", ".mlp.gate."},
                         {".block_sparse_moe.router.", ".mlp.gate."},
                         {".block_sparse_moe.input_linear.weight.", ".mlp.experts.gate_up_proj."},
                         {".block_sparse_moe.output_linear.weight.", ".mlp.experts.down_proj."},
                         {".block_sparse_moe.", ".mlp."}};
}

constexpr char kDefaults[] = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6})";

}  // namespace

extern const Family kGranite{.model_type = "granite",
                             .architecture = "GraniteForCausalLM",
                             .defaults = kDefaults,
                             .describe_block = DenseBlock,
                             .amend_model = Amend};

extern const Family kGraniteMoe{.model_type = "granitemoe",
                                .architecture = "GraniteMoeForCausalLM",
                                .defaults = kDefaults,
                                .describe_block = MoeBlock,
                                .amend_model = AmendWithExperts};

extern const Family kGraniteMoeHybrid{.model_type = "granitemoehybrid",
                                      .architecture = "GraniteMoeHybridForCausalLM",
                                      .defaults = kDefaults,
                                      .describe_block = HybridBlock,
                                      .amend_model = AmendWithExperts};

}  // namespace loraplex
