// Mixtral is Mistral with a mixture of experts in every layer.

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

BlockSpec Block(const LayerParts& layer) {
  AttentionSpec attention = layer.Attention(/*bias=*/false);
  attention.scores.window = layer.Window(/*slides=*/true);
  return layer.PreNormBlock(attention, layer.Mixture({.width = "intermediate_size"}));
}

void Amend(const ConfigFields&, ModelDescription& model) {
  model.names.renames = {{".block_sparse_moe.", ".mlp."},
                         {".w1.", ".gate_proj."},
                         {".w2.", ".down_proj."},
                         {".w3.", ".up_proj."}};
  model.habits.unsloth_groups_by_expert = true;
}

}  // namespace

extern const Family kMixtral{
    .model_type = "mixtral",
    .architecture = "MixtralForCausalLM",
    .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6})",
    .describe_block = Block,
    .amend_model = Amend};

}  // namespace loraplex
