// Gemma 2 and 3 have a norm on both sides of each branch, GELU, scaled embeddings, and sliding
// layers between the full ones. Gemma 2 caps its scores and logits. Gemma 3 norms each head of q
// and k instead, and rotates its sliding layers by another base.

#include <cmath>

#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

BlockSpec BlockAround(const LayerParts& layer, AttentionSpec attention, bool slides) {
  attention.scores.window = layer.Window(slides);
  attention.scores.scale =
      static_cast<float>(1 / std::sqrt(layer.fields().Positive("query_pre_attn_scalar")));
  return {.mixer_norms = {FromOne(layer.Norm("input_layernorm")),
                          FromOne(layer.Norm("post_attention_layernorm"))},
          .mixer = attention,
          .feed_forward_norms = {FromOne(layer.Norm("pre_feedforward_layernorm")),
                                 FromOne(layer.Norm("post_feedforward_layernorm"))},
          .feed_forward = layer.Mlp()};
}

BlockSpec Gemma2Block(const LayerParts& layer) {
  AttentionSpec attention = layer.Attention(layer.fields().Flag("attention_bias"));
  attention.scores.softcap = Softcap(layer.fields(), "attn_logit_softcapping");
  return BlockAround(layer, attention, layer.Slides(layer.index() % 2 == 0));
}

BlockSpec Gemma3Block(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  const bool slides =
      layer.Slides((layer.index() + 1) % fields.Count("sliding_window_pattern", 6) != 0);
  AttentionSpec attention = layer.UnrotatedAttention(fields.Flag("attention_bias"));
  attention.rotary = ReadRopeOfLayer(fields, attention.head_dim, slides,
                                     fields.Positive("rope_local_base_freq", 1e4));
  attention.query_norm = FromOne(layer.Norm("self_attn.q_norm", attention.head_dim));
  attention.key_norm = FromOne(layer.Norm("self_attn.k_norm", attention.head_dim));
  return BlockAround(layer, attention, slides);
}

void Amend(const ConfigFields& fields, ModelDescription& model) {
  model.final_norm = FromOne(model.final_norm);
  model.vocabulary.embedding_scale = static_cast<float>(std::sqrt(model.hidden()));
  model.vocabulary.logits_softcap = Softcap(fields, "final_logit_softcapping");
}

// Gemma 3 has always scaled inside its embedding module, where old PEFT did not look.
void AmendGemma3(const ConfigFields& fields, ModelDescription& model) {
  Amend(fields, model);
  model.habits.embedding_scale_missed_by_old_peft = model.vocabulary.embedding_scale;
}

void AmendMultimodal(const ConfigFields&, ModelDescription& model) {
  // The outer model's head applies none.
  model.vocabulary.logits_softcap = 0;
}

}  // namespace

extern const Family kGemma2{
    .model_type = "gemma2",
    .architecture = "Gemma2ForCausalLM",
    .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "final_logit_softcapping": 30,
        "attn_logit_softcapping": 50})",
    .describe_block = Gemma2Block,
    .amend_model = Amend};

extern const Family kGemma3Text{
    .model_type = "gemma3_text",
    .architecture = "Gemma3ForCausalLM",
    .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096})",
    .describe_block = Gemma3Block,
    .amend_model = AmendGemma3};

extern const Family kGemma3{.model_type = "gemma3",
                            .architecture = "Gemma3ForConditionalGeneration",
                            .defaults = R"({"tie_word_embeddings": true})",
                            .amend_model = AmendMultimodal,
                            .text_model_type = "gemma3_text",
                            .towers = kLlavaTowers};

}  // namespace loraplex
