// Phi-3 and Phi-4 are Mistral with q, k and v in one module, gate and up in another, and LongRoPE.

#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

BlockSpec Block(const LayerParts& layer) {
  AttentionSpec attention = layer.UnrotatedAttention(/*bias=*/false);
  const std::vector<LinearSpec> qkv =
      layer.Fused("self_attn.qkv_proj",
                  {attention.queries.outputs, attention.keys.outputs, attention.values.outputs});
  attention.queries = qkv[0];
  attention.keys = qkv[1];
  attention.values = qkv[2];
  attention.rotary = ReadLongRope(layer.fields(), attention.head_dim);
  attention.scores.window = layer.Window(/*slides=*/true);
  const int64_t width = layer.fields().Count("intermediate_size");
  return layer.PreNormBlock(attention, layer.FusedMlp("mlp.gate_up_proj", "mlp.down_proj", width));
}

}  // namespace

extern const Family kPhi3{
    .model_type = "phi3",
    .architecture = "Phi3ForCausalLM",
    .defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5})",
    .describe_block = Block};

}  // namespace loraplex
