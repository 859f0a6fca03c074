// OLMo 2 has its norms after each branch, and norms q and k over all heads at once. OLMo 3 adds
// sliding layers, whose RoPE is never scaled.

#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

BlockSpec BlockAround(const LayerParts& layer, AttentionSpec attention) {
  attention.query_norm = layer.Norm("self_attn.q_norm", attention.queries.outputs);
  attention.key_norm = layer.Norm("self_attn.k_norm", attention.keys.outputs);
  return {.mixer_norms = {.after = layer.Norm("post_attention_layernorm")},
          .mixer = attention,
          .feed_forward_norms = {.after = layer.Norm("post_feedforward_layernorm")},
          .feed_forward = layer.Mlp()};
}

BlockSpec Olmo2Block(const LayerParts& layer) {
  return BlockAround(layer, layer.Attention(layer.fields().Flag("attention_bias")));
}

BlockSpec Olmo3Block(const LayerParts& layer) {
  constexpr double kSlidingTheta = 5e5;
  const bool slides = layer.Slides((layer.index() + 1) % 4 != 0);
  AttentionSpec attention = layer.UnrotatedAttention(layer.fields().Flag("attention_bias"));
  attention.rotary = ReadRopeOfLayer(layer.fields(), attention.head_dim, slides, kSlidingTheta);
  attention.scores.window = layer.Window(slides);
  return BlockAround(layer, attention);
}

}  // namespace

extern const Family kOlmo2{.model_type = "olmo2",
                           .architecture = "Olmo2ForCausalLM",
                           .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})",
                           .describe_block = Olmo2Block};

extern const Family kOlmo3{
    .model_type = "olmo3",
    .architecture = "Olmo3ForCausalLM",
    .defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
        "sliding_window": 4096})",
    .describe_block = Olmo3Block};

}  // namespace loraplex
