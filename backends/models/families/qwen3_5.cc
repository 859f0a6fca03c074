// In Qwen3-Next and Qwen3.5 most layers are a gated delta rule. The others are Qwen3's attention
// with a gate inside q_proj, and turn only part of each head. The two families differ in how they
// store the rule's products.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/models/families/families.h"
#include "backends/models/families/qwen.h"
#include "backends/models/families/rope.h"

namespace loraplex {
namespace {

constexpr int64_t kMaxValuesOfAKeyHead = 2048;
constexpr int64_t kMaxTaps = 16;

bool IsRecurrent(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  if (!fields.Has("layer_types")) {
    return (layer.index() + 1) % fields.Count("full_attention_interval", 4) != 0;
  }
  const std::string type = layer.EntryIn("layer_types");
  if (type != "linear_attention" && type != "full_attention") {
    fields.Fail("layer_types", "must give each layer full_attention or linear_attention");
  }
  return type == "linear_attention";
}

AttentionSpec GatedAttention(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  if (!fields.Flag("attn_output_gate", true)) fields.Fail("attn_output_gate", "is not supported");
  const bool bias = fields.Flag("attention_bias");
  AttentionSpec attention = layer.UnrotatedAttention(bias);
  const int64_t dim = fields.CountUpTo("head_dim", kMaxPatternedHeadDim);
  const std::vector<LinearSpec> halves =
      layer.Interleaved("self_attn.q_proj", attention.heads, {dim, dim}, bias);
  attention.queries = halves[0];
  attention.output_gate = halves[1];
  attention.query_norm = FromOne(layer.Norm("self_attn.q_norm", dim));
  attention.key_norm = FromOne(layer.Norm("self_attn.k_norm", dim));
  // The sections of multimodal RoPE count for nothing, since text has one position on all axes.
  attention.rotary = ReadPartialRope(fields, dim);
  return attention;
}

DeltaShape ReadDeltaShape(const ConfigFields& fields) {
  constexpr char kValueHeads[] = "linear_num_value_heads";
  DeltaShape shape{.key_heads = fields.CountUpTo("linear_num_key_heads", kMaxHeads),
                   .value_heads = fields.CountUpTo(kValueHeads, kMaxHeads),
                   .key_dim = fields.CountUpTo("linear_key_head_dim", kMaxPatternedHeadDim),
                   .value_dim = fields.CountUpTo("linear_value_head_dim", kMaxPatternedHeadDim),
                   .taps = fields.CountUpTo("linear_conv_kernel_dim", kMaxTaps)};
  if (shape.value_heads % shape.key_heads != 0) {
    fields.Fail(kValueHeads, "must be a multiple of linear_num_key_heads");
  }
  if (shape.value_heads / shape.key_heads * shape.value_dim > kMaxValuesOfAKeyHead) {
    fields.Fail(kValueHeads,
                absl::StrCat("gives a key head over ", kMaxValuesOfAKeyHead, " values"));
    shape.value_heads = shape.key_heads;
  }
  return shape;
}

// Leaves out the six products that read the residual stream.
DeltaRuleSpec DeltaRuleWithoutInputs(const LayerParts& layer) {
  const ConfigFields& fields = layer.fields();
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string name = fields.Text(key, "silu");
    if (name != "silu" && name != "swish") fields.Fail(key, "must be silu");
  }
  const DeltaShape shape = ReadDeltaShape(fields);
  return {
      .shape = shape,
      .convolution = {layer.Name("linear_attn.conv1d.weight"), {shape.channels(), 1, shape.taps}},
      .log_rates = {layer.Name("linear_attn.A_log"), {shape.value_heads}},
      .step_biases = {layer.Name("linear_attn.dt_bias"), {shape.value_heads}},
      .norm = layer.Norm("linear_attn.norm", shape.value_dim),
      .output = {layer.Name("linear_attn.out_proj"), layer.hidden(),
                 shape.value_heads * shape.value_dim}};
}

// Qwen3.5 keeps all queries, then all keys and then all values in one module.
DeltaRuleSpec SplitDeltaRule(const LayerParts& layer) {
  DeltaRuleSpec rule = DeltaRuleWithoutInputs(layer);
  const DeltaShape& shape = rule.shape;
  const int64_t keys = shape.key_heads * shape.key_dim, values = rule.output.inputs;
  const std::vector<LinearSpec> qkv = layer.Fused("linear_attn.in_proj_qkv", {keys, keys, values});
  rule.queries = qkv[0];
  rule.keys = qkv[1];
  rule.values = qkv[2];
  rule.queries.name_as_part = layer.Name("linear_attn.in_proj_q");
  rule.keys.name_as_part = layer.Name("linear_attn.in_proj_k");
  rule.values.name_as_part = layer.Name("linear_attn.in_proj_v");
  rule.gates = {layer.Name("linear_attn.in_proj_z"), values, layer.hidden()};
  rule.strengths = {layer.Name("linear_attn.in_proj_b"), shape.value_heads, layer.hidden()};
  rule.steps = {layer.Name("linear_attn.in_proj_a"), shape.value_heads, layer.hidden()};
  return rule;
}

// Qwen3-Next keeps together all rows that belong to one key head.
DeltaRuleSpec InterleavedDeltaRule(const LayerParts& layer) {
  DeltaRuleSpec rule = DeltaRuleWithoutInputs(layer);
  const DeltaShape& shape = rule.shape;
  const int64_t group = shape.value_heads / shape.key_heads, values = group * shape.value_dim;
  const std::vector<LinearSpec> qkvz = layer.Interleaved(
      "linear_attn.in_proj_qkvz", shape.key_heads, {shape.key_dim, shape.key_dim, values, values});
  const std::vector<LinearSpec> ba =
      layer.Interleaved("linear_attn.in_proj_ba", shape.key_heads, {group, group});
  rule.queries = qkvz[0];
  rule.keys = qkvz[1];
  rule.values = qkvz[2];
  rule.gates = qkvz[3];
  rule.strengths = ba[0];
  rule.steps = ba[1];
  return rule;
}

BlockSpec BlockAround(const LayerParts& layer, DeltaRuleSpec (*delta_rule)(const LayerParts&),
                      const FeedForwardSpec& feed_forward) {
  BlockSpec block = IsRecurrent(layer) ? layer.PreNormBlock(delta_rule(layer), feed_forward)
                                       : layer.PreNormBlock(GatedAttention(layer), feed_forward);
  for (BranchNorms* norms : {&block.mixer_norms, &block.feed_forward_norms}) {
    norms->before = FromOne(*norms->before);
  }
  return block;
}

BlockSpec DenseBlock(const LayerParts& layer) {
  return BlockAround(layer, SplitDeltaRule, layer.Mlp());
}

BlockSpec MoeBlock(const LayerParts& layer) {
  // In this family transformers renormalizes whatever the config says.
  if (!layer.fields().Flag("norm_topk_prob")) layer.fields().Fail("norm_topk_prob", "must be true");
  return BlockAround(layer, SplitDeltaRule, QwenMixture(layer, /*has_shared_expert=*/true));
}

BlockSpec NextBlock(const LayerParts& layer) {
  return BlockAround(layer, InterleavedDeltaRule, QwenMixture(layer, /*has_shared_expert=*/true));
}

void Amend(const ConfigFields&, ModelDescription& model) {
  model.final_norm = FromOne(model.final_norm);
  model.habits.unsloth_groups_by_expert = true;
}

// The text model passes over both too, so that it can load the multimodal one's files.
constexpr std::string_view kTowers[] = {"mtp", "visual"};

}  // namespace

extern const Family kQwen3Next{
    .model_type = "qwen3_next",
    .architecture = "Qwen3NextForCausalLM",
    .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "num_experts_per_tok": 10, "norm_topk_prob": true})",
    .describe_block = NextBlock,
    .amend_model = Amend,
    .towers = kTowers};

extern const Family kQwen35Text{
    .model_type = "qwen3_5_text",
    .architecture = "Qwen3_5ForCausalLM",
    .defaults = R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
    .describe_block = DenseBlock,
    .amend_model = Amend,
    .towers = kTowers};

extern const Family kQwen35MoeText{
    .model_type = "qwen3_5_moe_text",
    .architecture = "Qwen3_5MoeForCausalLM",
    .defaults = R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
        "norm_topk_prob": true})",
    .describe_block = MoeBlock,
    .amend_model = Amend,
    .towers = kTowers};

extern const Family kQwen35{.model_type = "qwen3_5",
                            .architecture = "Qwen3_5ForConditionalGeneration",
                            .defaults = "{}",
                            .text_model_type = "qwen3_5_text"};

extern const Family kQwen35Moe{.model_type = "qwen3_5_moe",
                               .architecture = "Qwen3_5MoeForConditionalGeneration",
                               .defaults = "{}",
                               .text_model_type = "qwen3_5_moe_text"};

}  // namespace loraplex
