// SmolLM3 is Llama in which some layers have no RoPE, and may have a sliding window instead.

#include <vector>

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

// Despite its name, `no_rope_layers` holds 1 for each layer that has RoPE.
bool Rotates(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  if (!fields.Has("no_rope_layers")) {
    return (layer.index() + 1) % fields.Count("no_rope_layer_interval", 4) != 0;
  }
  const std::vector<int32_t> marks = fields.Indices("no_rope_layers");
  if (layer.index() < std::ssize(marks)) return marks[layer.index()] != 0;
  fields.Fail("no_rope_layers", "must have an entry for each layer");
  return false;
}

BlockSpec Block(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  const bool rotates = Rotates(layer), bias = fields.Flag("attention_bias");
  AttentionSpec attention = rotates ? layer.Attention(bias) : layer.UnrotatedAttention(bias);
  attention.scores.window =
      layer.Window(layer.Slides(!rotates && fields.Flag("use_sliding_window")));
  return layer.PreNormBlock(attention, layer.Mlp(fields.Flag("mlp_bias")));
}

}  // namespace

extern const Family kSmolLm3{
    .model_type = "smollm3",
    .architecture = "SmolLM3ForCausalLM",
    .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "rope_theta": 2e6, "tie_word_embeddings": true})",
    .describe_block = Block};

}  // namespace loraplex
