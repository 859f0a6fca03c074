// Llama 2 and 3, and the models that borrow their architecture, such as SmolLM2.

#include "backends/models/families/families.h"

namespace loraplex {
namespace {

BlockSpec Block(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  return layer.PreNormBlock(layer.Attention(fields.Flag("attention_bias")),
                            layer.Mlp(fields.Flag("mlp_bias")));
}

}  // namespace

extern const Family kLlama{.model_type = "llama",
                           .architecture = "LlamaForCausalLM",
                           .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6})",
                           .describe_block = Block};

}  // namespace loraplex
