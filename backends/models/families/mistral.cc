// Mistral is Llama with a sliding window.

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

BlockSpec Block(const LayerParts& layer) {
  AttentionSpec attention = layer.Attention(/*bias=*/false);
  attention.scores.window = layer.Window(layer.Slides(true));
  return layer.PreNormBlock(attention, layer.Mlp());
}

}  // namespace

extern const Family kMistral{
    .model_type = "mistral",
    .architecture = "MistralForCausalLM",
    .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096})",
    .describe_block = Block};

}  // namespace loraplex
