// Ministral 3 is Mistral with queries that grow with their position. Mistral 3 is the multimodal
// model around either of them.

#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

BlockSpec Block(const LayerParts& layer) {
  AttentionSpec attention = layer.Attention(/*bias=*/false);
  attention.scores.window = layer.Window(/*slides=*/true);
  const ConfigFields rope = RopeSettings(layer.fields());
  attention.rotary.query_growth = static_cast<float>(rope.Number("llama_4_scaling_beta"));
  attention.rotary.query_growth_period =
      static_cast<int32_t>(rope.Count("original_max_position_embeddings"));
  return layer.PreNormBlock(attention, layer.Mlp());
}

}  // namespace

extern const Family kMinistral3{
    .model_type = "ministral3",
    .architecture = "Ministral3ForCausalLM",
    .defaults = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
        "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
            "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1}})",
    .describe_block = Block};

extern const Family kMistral3{.model_type = "mistral3",
                              .architecture = "Mistral3ForConditionalGeneration",
                              .defaults = R"({"tie_word_embeddings": true})",
                              .text_model_type = "mistral",
                              .towers = kLlavaTowers};

}  // namespace loraplex
