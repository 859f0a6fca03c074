// Gemma 4 has Gemma 3's norms with plain weights, a norm on its values, and wider heads in its full
// layers. By size, it also has keys that serve as values, late layers that read earlier ones' KV,
// an embedding for each layer, or experts beside its MLP. Gemma 4 Unified has the same text model.

#include <cmath>
#include <map>
#include <string>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

constexpr char kSharingLayers[] = "num_kv_shared_layers";

int64_t FirstToShareKv(const ConfigFields& fields) {
  const int64_t layers = fields.Count("num_hidden_layers");
  return layers - fields.Count(kSharingLayers, 0, 0, layers - 1);
}

int64_t LayerInputWidth(const ConfigFields& fields) {
  constexpr int64_t kMost = 1 << 16;
  return fields.Count("hidden_size_per_layer_input", 0, 0, kMost);
}

// Published configs size the heads of all full layers with two fields. transformers reads those
// only without a `per_layer_config`, which it saves in their place.
AttentionSpec SizedAttention(const LayerParts& layer, bool slides) {
  const ConfigFields& fields = layer.fields();
  Field kv_heads{fields, "num_key_value_heads"}, head_dim{fields, "head_dim"};
  if (!slides && !fields.Has("per_layer_config")) {
    head_dim.key = "global_head_dim";
    if (fields.Flag("attention_k_eq_v") && fields.Has("num_global_key_value_heads")) {
      kv_heads.key = "num_global_key_value_heads";
    }
  }
  const ConfigFields by_layer = fields.Object("per_layer_config");
  const int64_t layers = fields.Count("num_hidden_layers");
  for (const std::string& number : by_layer.Keys()) {
    int64_t index = 0;
    if (!absl::SimpleAtoi(number, &index) || index < 0 || index >= layers) {
      by_layer.Fail(number, "is not the number of a layer");
    }
    if (index != layer.index() || !fields.status().ok()) continue;
    const ConfigFields own = by_layer.Object(number);
    for (const std::string& key : own.Keys()) {
      if (key != kv_heads.key && key != head_dim.key) own.Fail(key, "cannot differ by layer");
      (key == kv_heads.key ? kv_heads : head_dim).holder = own;
    }
  }
  return layer.UnrotatedAttention(fields.Flag("attention_bias"), kv_heads, head_dim);
}

AttentionSpec Attention(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  // transformers makes the last layer a full one, whatever the config says.
  const bool slides = layer.Slides((layer.index() + 1) % 6 != 0) &&
                      layer.index() + 1 < fields.Count("num_hidden_layers");
  AttentionSpec attention = SizedAttention(layer, slides);
  attention.scores = {.window = slides ? fields.Count("sliding_window") : 0, .scale = 1};
  attention.rotary = ReadProportionalRope(fields, attention.head_dim, slides);
  attention.query_norm = layer.Norm("self_attn.q_norm", attention.head_dim);
  attention.key_norm = layer.Norm("self_attn.k_norm", attention.head_dim);
  attention.value_norm = {.width = attention.head_dim, .epsilon = attention.key_norm->epsilon};
  if (!slides && fields.Flag("attention_k_eq_v")) attention.values = attention.keys;
  return attention;
}

MlpBesideMoeSpec WithExperts(const LayerParts& layer, const MlpSpec& mlp) {
  MoeSpec moe = layer.Mixture({.width = "moe_intermediate_size", .top_k = "top_k_experts"});
  moe.router.module = layer.Name("router.proj");
  moe.expert_scales = {layer.Name("router.per_expert_scale"), {moe.experts()}};
  moe.experts_module = layer.Name("experts");
  return {.before_mlp = layer.Norm("pre_feedforward_layernorm"),
          .mlp = mlp,
          .after_mlp = layer.Norm("post_feedforward_layernorm_1"),
          .before_router = layer.Norm("router.norm"),
          .router_input_scale = static_cast<float>(1 / std::sqrt(layer.hidden())),
          .before_experts = layer.Norm("pre_feedforward_layernorm_2"),
          .moe = moe,
          .after_experts = layer.Norm("post_feedforward_layernorm_2")};
}

BlockSpec Block(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  const bool wide = fields.Flag("use_double_wide_mlp") && layer.index() >= FirstToShareKv(fields);
  const MlpSpec mlp = layer.Mlp("mlp", fields.Count("intermediate_size") * (wide ? 2 : 1));
  BlockSpec block{
      .mixer_norms = {layer.Norm("input_layernorm"), layer.Norm("post_attention_layernorm")},
      .mixer = Attention(layer),
      .feed_forward_norms = {.after = layer.Norm("post_feedforward_layernorm")},
      .stream_scale = ParameterSpec{layer.Name("layer_scalar"), {1}}};
  if (fields.Flag("enable_moe_block")) {
    block.feed_forward = WithExperts(layer, mlp);
  } else {
    block.feed_forward_norms.before = layer.Norm("pre_feedforward_layernorm");
    block.feed_forward = mlp;
  }
  if (const int64_t width = LayerInputWidth(fields); width > 0) {
    block.layer_input = {.gate = {layer.Name("per_layer_input_gate"), width, layer.hidden()},
                         .output = {layer.Name("per_layer_projection"), layer.hidden(), width},
                         .norm = layer.Norm("post_per_layer_input_norm"),
                         .activation = mlp.activation};
  }
  return block;
}

// A late layer reads the last KV of its own kind. Checkpoints still hold its unused modules.
void ShareKv(const ConfigFields& fields, ModelDescription& model) {
  const int64_t first = FirstToShareKv(fields);
  std::map<std::tuple<int64_t, int64_t, int64_t>, int64_t> owners;
  for (int64_t index = 0; index < std::ssize(model.blocks); ++index) {
    auto& attention = std::get<AttentionSpec>(model.blocks[index].mixer);
    const std::tuple kind(attention.scores.window, attention.kv_heads, attention.head_dim);
    if (index < first) {
      owners[kind] = index;
      continue;
    }
    if (!owners.contains(kind)) {
      fields.Fail(kSharingLayers, absl::StrCat("leaves layer ", index, " no KV of its kind"));
    }
    attention.kv_layer = owners[kind];
    for (const char* module : {"k_proj", "v_proj", "k_norm", "v_norm"}) {
      model.names.towers.push_back(
          absl::StrCat(model.names.blocks, ".", index, ".self_attn.", module));
    }
  }
}

LayerEmbeddingSpec LayerEmbedding(const ConfigFields& fields, const ModelDescription& model) {
  const int64_t width = LayerInputWidth(fields), all = width * std::ssize(model.blocks);
  const int64_t tokens = fields.Count("vocab_size_per_layer_input");
  if (tokens < model.vocabulary.tokens()) {
    fields.Fail("vocab_size_per_layer_input", "is below vocab_size");
  }
  const std::string& body = model.names.body;
  return {.table = {body + ".embed_tokens_per_layer", tokens, all, false, ModuleRole::kEmbedding},
          .table_scale = static_cast<float>(std::sqrt(width)),
          .projection = {body + ".per_layer_model_projection", all, model.hidden()},
          .projection_scale = static_cast<float>(1 / std::sqrt(model.hidden())),
          .norm = {body + ".per_layer_projection_norm", width, model.final_norm.epsilon},
          .scale = static_cast<float>(std::sqrt(0.5))};
}

void Amend(const ConfigFields& fields, ModelDescription& model) {
  if (fields.IsOn("attn_logit_softcapping")) {
    fields.Fail("attn_logit_softcapping", "is not supported");
  }
  model.vocabulary.embedding_scale = static_cast<float>(std::sqrt(model.hidden()));
  // Unlike Gemma 3's, the outer model's head applies this too.
  model.vocabulary.logits_softcap = Softcap(fields, "final_logit_softcapping");
  model.names.renames = {{".router.scale.", ".router.norm.weight."}};
  model.habits.unsloth_groups_by_expert = true;
  ShareKv(fields, model);
  if (LayerInputWidth(fields) > 0) model.layer_embedding = LayerEmbedding(fields, model);
}

constexpr std::string_view kTowers[] = {"vision_tower", "vision_embedder", "embed_vision",
                                        "audio_tower", "embed_audio"};

}  // namespace

extern const Family kGemma4Text{
    .model_type = "gemma4_text",
    .architecture = "Gemma4ForCausalLM",
    .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
        "tie_word_embeddings": true, "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
            {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
    .describe_block = Block,
    .amend_model = Amend,
    .towers = kTowers,
    .reads_per_layer_config = true};

extern const Family kGemma4UnifiedText{
    .model_type = "gemma4_unified_text",
    .architecture = "Gemma4UnifiedForCausalLM",
    .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 1024,
        "tie_word_embeddings": true,
        "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
            {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
    .describe_block = Block,
    .amend_model = Amend,
    .towers = kTowers,
    .reads_per_layer_config = true};

extern const Family kGemma4{.model_type = "gemma4",
                            .architecture = "Gemma4ForConditionalGeneration",
                            .defaults = R"({"tie_word_embeddings": true})",
                            .text_model_type = "gemma4_text"};

extern const Family kGemma4Unified{.model_type = "gemma4_unified",
                                   .architecture = "Gemma4UnifiedForConditionalGeneration",
                                   .defaults = R"({"tie_word_embeddings": true})",
                                   .text_model_type = "gemma4_unified_text"};

}  // namespace loraplex
