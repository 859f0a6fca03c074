#include "backends/models/families.h"

#include <algorithm>

namespace loraplex {
namespace {

// `absent` holds only when the field is not there at all: null and 0 both switch the window off.
int64_t SlidingWindow(const ConfigFields& fields, int64_t absent = 4096) {
  return fields.Count("sliding_window", fields.Mentions("sliding_window") ? 0 : absent, 0);
}

// As `layer_types` says, or as `otherwise` if there is none.
bool Slides(const ConfigFields& fields, int64_t layer, bool otherwise) {
  if (!fields.Has("layer_types")) return otherwise;
  const std::vector<std::string> types = fields.Texts("layer_types");
  const std::string type = layer < std::ssize(types) ? types[layer] : "";
  if (type != "sliding_attention" && type != "full_attention") {
    fields.Fail("layer_types", "must give each layer full_attention or sliding_attention");
  }
  return type == "sliding_attention";
}

int64_t QwenWindow(const ConfigFields& fields, bool slides) {
  return slides && fields.Flag("use_sliding_window") ? SlidingWindow(fields) : 0;
}

void ReadAttentionBias(const ConfigFields& fields, AttentionSpec& attention) {
  attention.qkv_bias = attention.output_bias = fields.Flag("attention_bias");
}

MlpSpec PlainMlp(const ConfigFields& fields) {
  return {.width = fields.Count("intermediate_size")};
}

MoeSpec Mixture(const ConfigFields& fields, const char* width_key) {
  constexpr int64_t kMaxExperts = 4096;
  const char* count_key = fields.Has("num_experts") ? "num_experts" : "num_local_experts";
  const MoeSpec spec{.experts = fields.Count(count_key),
                     .top_k = fields.Count("num_experts_per_tok"),
                     .width = fields.Count(width_key)};
  if (spec.experts > kMaxExperts) fields.Fail(count_key, "is above 4096");
  if (spec.top_k > spec.experts) fields.Fail("num_experts_per_tok", "is above the experts' number");
  return spec;
}

std::variant<MlpSpec, MoeSpec> QwenMixture(const ConfigFields& fields, int64_t layer,
                                           int64_t shared_width) {
  if (std::ranges::count(fields.Indices("mlp_only_layers"), layer) > 0 ||
      (layer + 1) % fields.Count("decoder_sparse_step", 1) != 0) {
    return PlainMlp(fields);
  }
  MoeSpec spec = Mixture(fields, "moe_intermediate_size");
  spec.renormalize = fields.Flag("norm_topk_prob");
  spec.shared_width = shared_width;
  return spec;
}

void Llama(const ConfigFields& fields, int64_t, BlockSpec& block) {
  ReadAttentionBias(fields, block.attention);
  block.feed_forward = MlpSpec{fields.Count("intermediate_size"), fields.Flag("mlp_bias")};
}

void Mistral(const ConfigFields& fields, int64_t layer, BlockSpec& block) {
  block.attention.window = Slides(fields, layer, true) ? SlidingWindow(fields) : 0;
  block.feed_forward = PlainMlp(fields);
}

void Qwen2(const ConfigFields& fields, int64_t layer, BlockSpec& block) {
  const bool late = layer >= fields.Count("max_window_layers", 28, 0);
  block.attention.window = QwenWindow(fields, Slides(fields, layer, late));
  block.attention.qkv_bias = true;
  block.feed_forward = PlainMlp(fields);
}

void Qwen3(const ConfigFields& fields, int64_t layer, BlockSpec& block) {
  Qwen2(fields, layer, block);
  ReadAttentionBias(fields, block.attention);
  block.attention.qk_norm = true;
}

void Mixtral(const ConfigFields& fields, int64_t, BlockSpec& block) {
  block.attention.window = SlidingWindow(fields, /*absent=*/0);
  block.feed_forward = Mixture(fields, "intermediate_size");
}

void Qwen2Moe(const ConfigFields& fields, int64_t layer, BlockSpec& block) {
  const bool early_even = layer % 2 == 0 && layer < fields.Count("max_window_layers", 28, 0);
  block.attention.window = QwenWindow(fields, Slides(fields, layer, early_even));
  block.attention.qkv_bias = fields.Flag("qkv_bias", true);
  block.feed_forward = QwenMixture(fields, layer, fields.Count("shared_expert_intermediate_size"));
}

void Qwen3Moe(const ConfigFields& fields, int64_t layer, BlockSpec& block) {
  block.attention.window = QwenWindow(fields, /*slides=*/true);
  ReadAttentionBias(fields, block.attention);
  block.attention.qk_norm = true;
  block.feed_forward = QwenMixture(fields, layer, /*shared_width=*/0);
}

// A softmax over the top k is the renormalized softmax over all.
void GraniteMoe(const ConfigFields& fields, int64_t, BlockSpec& block) {
  ReadAttentionBias(fields, block.attention);
  block.attention.scale = static_cast<float>(fields.Positive("attention_multiplier", 1));
  block.feed_forward = Mixture(fields, "intermediate_size");
}

void GraniteScales(const ConfigFields& fields, ModelConfig& config) {
  config.stream.residual_scale = static_cast<float>(fields.Number("residual_multiplier", 1));
  config.vocabulary.embedding_scale = static_cast<float>(fields.Number("embedding_multiplier", 1));
  config.vocabulary.logits_scale = static_cast<float>(1 / fields.Positive("logits_scaling", 1));
}

constexpr Family kFamilies[] = {
    {.model_type = "llama",
     .architecture = "LlamaForCausalLM",
     .describe_block = Llama,
     .max_positions = 2048},
    {.model_type = "mistral",
     .architecture = "MistralForCausalLM",
     .describe_block = Mistral,
     .max_positions = 131072,
     .kv_heads = 8},
    {.model_type = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .describe_block = Qwen2,
     .kv_heads = 32},
    {.model_type = "qwen3",
     .architecture = "Qwen3ForCausalLM",
     .describe_block = Qwen3,
     .kv_heads = 32,
     .head_dim = 128},
    {.model_type = "mixtral",
     .architecture = "MixtralForCausalLM",
     .describe_block = Mixtral,
     .max_positions = 131072,
     .kv_heads = 8,
     .epsilon = 1e-5,
     .rope_theta = 1e6},
    {.model_type = "qwen2_moe",
     .architecture = "Qwen2MoeForCausalLM",
     .describe_block = Qwen2Moe,
     .kv_heads = 16},
    {.model_type = "qwen3_moe",
     .architecture = "Qwen3MoeForCausalLM",
     .describe_block = Qwen3Moe,
     .kv_heads = 4},
    {.model_type = "granitemoe",
     .architecture = "GraniteMoeForCausalLM",
     .describe_block = GraniteMoe,
     .describe_model = GraniteScales,
     .max_positions = 2048},
};

}  // namespace

std::span<const Family> Families() { return kFamilies; }

}  // namespace loraplex
