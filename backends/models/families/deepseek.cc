// DeepSeek V3 has latent attention, a few dense layers, and then experts that are picked by group.

#include "backends/models/families/deepseek.h"

#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/models/families/families.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

constexpr int64_t kMaxLatent = 2048;
constexpr int64_t kMaxSharedExperts = 64;

// Files keep `plain` rows before the rotary ones, whose pairs may be neighbours. The pattern puts
// the rotary ones first, with all pairs' first elements before their second.
RowPattern RotaryFirst(int64_t plain, int64_t rotary, bool neighbours) {
  RowPattern pattern{plain + rotary, {}};
  for (int64_t half = 0; half < 2; ++half) {
    for (int64_t pair = 0; pair < rotary / 2; ++pair) {
      pattern.picks.push_back(plain + (neighbours ? 2 * pair + half : half * rotary / 2 + pair));
    }
  }
  for (int64_t row = 0; row < plain; ++row) pattern.picks.push_back(row);
  return pattern;
}

// These norms do not follow `rms_norm_eps`.
NormSpec BottleneckNorm(const LayerParts& layer, std::string_view module, int64_t width) {
  return {layer.Name(module), width, 1e-6f};
}

RouteRule ReadRoute(const ConfigFields& fields, int64_t experts, int64_t top_k) {
  // transformers reads none of these three, but the publishers' own code does.
  for (const auto& [key, only] :
       {std::pair("scoring_func", "sigmoid"), {"topk_method", "noaux_tc"}}) {
    if (fields.Text(key, only) != only) fields.Fail(key, absl::StrCat("must be ", only));
  }
  if (fields.Count("moe_layer_freq", 1) != 1) fields.Fail("moe_layer_freq", "must be 1");
  const int64_t groups = fields.Count("n_group");
  const int64_t top_groups = fields.CountUpTo("topk_group", groups);
  if (experts % groups != 0 || experts / groups < 2) {
    fields.Fail("n_group", "must divide the experts into equal groups of two or more");
  }
  if (top_k > experts / groups * top_groups) {
    fields.Fail("num_experts_per_tok", "is above the number of experts in topk_group groups");
  }
  return {.sigmoid = true,
          .groups = static_cast<int32_t>(groups),
          .top_groups = static_cast<int32_t>(top_groups),
          .renormalize = fields.Flag("norm_topk_prob"),
          .scale = static_cast<float>(fields.Number("routed_scaling_factor"))};
}

BlockSpec Block(const LayerParts& layer) {
  return layer.PreNormBlock(DeepseekAttention(layer),
                            DeepseekFeedForward(layer, IsAmongFirstDense(layer)));
}

}  // namespace

LatentAttentionSpec DeepseekAttention(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  const int64_t heads = fields.CountUpTo("num_attention_heads", kMaxHeads);
  const int64_t rotary = fields.CountUpTo("qk_rope_head_dim", kMaxPatternedHeadDim);
  const int64_t plain = fields.CountUpTo("qk_nope_head_dim", kMaxPatternedHeadDim);
  const int64_t value = fields.CountUpTo("v_head_dim", kMaxPatternedHeadDim);
  const int64_t latent = fields.CountUpTo("kv_lora_rank", kMaxLatent), hidden = layer.hidden();
  if (rotary % 2 != 0) fields.Fail("qk_rope_head_dim", "must be even");
  if (fields.Count("head_dim", rotary) != rotary)
    fields.Fail("head_dim", "must be qk_rope_head_dim");
  if (fields.Count("num_key_value_heads", heads) != heads) {
    fields.Fail("num_key_value_heads", "must be num_attention_heads");
  }
  const bool bias = fields.Flag("attention_bias"), neighbours = fields.Flag("rope_interleave");
  LatentAttentionSpec attention{
      .heads = heads,
      .rotary_dim = rotary,
      .plain_dim = plain,
      .value_dim = value,
      .scores = {.scale = static_cast<float>(ScoreGainOfRope(fields) / std::sqrt(plain + rotary))},
      .rotary = ReadRope(fields, rotary),
      .queries = {layer.Name("self_attn.q_proj"), heads * (plain + rotary), hidden},
      .compression = {layer.Name("self_attn.kv_a_proj_with_mqa"), latent + rotary, hidden, bias},
      .latent_norm = BottleneckNorm(layer, "self_attn.kv_a_layernorm", latent),
      .expansion = {layer.Name("self_attn.kv_b_proj"), heads * (plain + value), latent},
      .output = {layer.Name("self_attn.o_proj"), hidden, heads * value, bias}};
  attention.queries.pattern = RotaryFirst(plain, rotary, neighbours);
  attention.compression.pattern = RotaryFirst(latent, rotary, neighbours);
  if (fields.Has("q_lora_rank")) {
    const int64_t width = fields.Count("q_lora_rank");
    attention.query_bottleneck = {.down = {layer.Name("self_attn.q_a_proj"), width, hidden, bias},
                                  .norm = BottleneckNorm(layer, "self_attn.q_a_layernorm", width)};
    attention.queries.module = layer.Name("self_attn.q_b_proj");
    attention.queries.inputs = width;
  }
  return attention;
}

bool IsAmongFirstDense(const LayerParts& layer) {
  return layer.index() < layer.fields().Count("first_k_dense_replace", std::nullopt, 0);
}

FeedForwardSpec DeepseekFeedForward(const LayerParts& layer, bool dense) {
  if (dense) return layer.Mlp();
  const ConfigFields& fields = layer.fields();
  MoeSpec moe = layer.Mixture({.width = "moe_intermediate_size", .count = "n_routed_experts"});
  moe.route = ReadRoute(fields, moe.experts(), moe.top_k);
  moe.choice_bias = {layer.Name("mlp.gate.e_score_correction_bias"), {moe.experts()}};
  const int64_t shared = fields.CountUpTo("n_shared_experts", kMaxSharedExperts);
  moe.shared = layer.Mlp("mlp.shared_experts", shared * moe.expert.width());
  return moe;
}

void AmendDeepseek(const ConfigFields& fields, ModelDescription& model) {
  model.habits.unsloth_groups_by_expert = true;
  // transformers saves the published field under the second name.
  const int64_t drafts = fields.Count(
      "num_nextn_predict_layers", fields.Count("num_mtp_layers", 1, 0, kMaxLayers), 0, kMaxLayers);
  for (int64_t draft = 0; draft < drafts; ++draft) {
    model.names.towers.push_back(
        absl::StrCat(model.names.blocks, ".", std::ssize(model.blocks) + draft));
  }
}

extern const Family kDeepseekV3{
    .model_type = "deepseek_v3",
    .architecture = "DeepseekV3ForCausalLM",
    .defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "rope_interleave": true, "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "num_experts_per_tok": 8, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5})",
    .describe_block = Block,
    .amend_model = AmendDeepseek};

}  // namespace loraplex
