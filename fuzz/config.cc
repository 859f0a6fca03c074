// The input is read as a model's config.json, as its quantization settings, as PEFT's
// adapter_config.json and as generation_config.json. What is accepted must be fit to compute with.

#include <cmath>
#include <variant>

#include "backends/models/cache_layout.h"
#include "backends/models/rank_limits.h"
#include "backends/models/read_description.h"
#include "backends/peft/peft_config.h"
#include "backends/quantization/quantization_config.h"
#include "fuzz/target.h"
#include "server/text/generation_config.h"

namespace loraplex {
namespace {

constexpr const char* kModules[] = {"model.layers.0.self_attn.q_proj", "lm_head",
                                    "model.layers.1.block_sparse_moe.experts.0.w1",
                                    "language_model.model.embed_tokens"};

// The input need not describe a model, so the other readers get the names of this one.
const ModuleNames& SomeNames() {
  static const auto* const kNames = new ModuleNames(
      ReadModelDescription(WriteScratchFile("config.json", R"({"model_type": "mistral3"})"))
          .value()
          .names);
  return *kNames;
}

void CheckProduct(const LinearSpec& linear, int64_t width, int64_t inputs) {
  const RowPattern& pattern = linear.pattern;
  Require(linear.rows.begin >= 0 && linear.rows.end <= linear.outputs);
  Require(pattern.period > 0 && linear.rows.size() % pattern.period == 0);
  for (const int64_t pick : pattern.picks) Require(pick >= 0 && pick < pattern.period);
  Require(width > 0 && linear.width() == width && inputs > 0 && linear.inputs == inputs);
}

void CheckScores(const RotarySpec& rotary, const ScoreRule& scores, int32_t max_positions) {
  Require(rotary.short_context == 0 || rotary.long_frequencies.size() == rotary.frequencies.size());
  Require(std::isfinite(rotary.amplitude) && std::isfinite(rotary.query_growth));
  for (const auto* table : {&rotary.frequencies, &rotary.long_frequencies}) {
    for (const float frequency : *table) {
      Require(std::isfinite(frequency * static_cast<float>(max_positions)));
    }
  }
  Require(std::isfinite(scores.scale) && scores.scale > 0 && scores.window >= 0);
  Require(std::isfinite(scores.softcap) && scores.softcap >= 0 && rotary.query_growth_period > 0);
}

void CheckLayer(const AttentionSpec& attention, const ModelDescription& model) {
  const int64_t queries = attention.heads * attention.head_dim;
  Require(attention.kv_heads > 0 && attention.heads % attention.kv_heads == 0);
  Require(attention.head_dim >= 2 * std::ssize(attention.rotary.frequencies));
  CheckScores(attention.rotary, attention.scores, model.max_positions);
  CheckProduct(attention.queries, queries, model.hidden());
  if (attention.output_gate) CheckProduct(*attention.output_gate, queries, model.hidden());
  for (const LinearSpec* linear : {&attention.keys, &attention.values}) {
    CheckProduct(*linear, attention.kv_heads * attention.head_dim, model.hidden());
  }
  if (!attention.kv_layer) return;
  const auto& owner = std::get<AttentionSpec>(model.blocks.at(*attention.kv_layer).mixer);
  Require(!owner.kv_layer && owner.scores.window == attention.scores.window);
  Require(owner.kv_heads == attention.kv_heads && owner.head_dim == attention.head_dim);
}

void CheckLayer(const LatentAttentionSpec& attention, const ModelDescription& model) {
  const auto& bottleneck = attention.query_bottleneck;
  Require(attention.rotary_dim == 2 * std::ssize(attention.rotary.frequencies));
  CheckScores(attention.rotary, attention.scores, model.max_positions);
  CheckProduct(attention.queries, attention.heads * (attention.rotary_dim + attention.plain_dim),
               bottleneck ? bottleneck->down.width() : model.hidden());
  CheckProduct(attention.compression, attention.rotary_dim + attention.latent(), model.hidden());
}

void CheckLayer(const DeltaRuleSpec& rule, const ModelDescription& model) {
  const DeltaShape& shape = rule.shape;
  Require(shape.key_heads > 0 && shape.value_heads % shape.key_heads == 0 && shape.taps > 0);
  const auto check = [&](const LinearSpec& first, const LinearSpec& second, int64_t width) {
    for (const LinearSpec* linear : {&first, &second}) CheckProduct(*linear, width, model.hidden());
  };
  check(rule.queries, rule.keys, shape.key_heads * shape.key_dim);
  check(rule.values, rule.gates, shape.value_heads * shape.value_dim);
  check(rule.strengths, rule.steps, shape.value_heads);
}

void CheckLayer(const MlpSpec& mlp, const ModelDescription& model) {
  CheckProduct(mlp.gate, mlp.width(), model.hidden());
  CheckProduct(mlp.up, mlp.width(), model.hidden());
}

void CheckLayer(const MoeSpec& moe, const ModelDescription& model) {
  const RouteRule& route = moe.route;
  Require(route.groups > 0 && moe.experts() % route.groups == 0 && std::isfinite(route.scale));
  Require(route.top_groups <= route.groups && (route.groups == 1 || moe.experts() > route.groups));
  Require(moe.top_k > 0 && moe.top_k <= moe.experts() / route.groups * route.top_groups);
  CheckLayer(moe.expert, model);
}

void CheckLayer(const MlpBesideMoeSpec& both, const ModelDescription& model) {
  CheckLayer(both.mlp, model);
  CheckLayer(both.moe, model);
}

void CheckModel(const std::filesystem::path& folder) {
  const absl::StatusOr<ModelDescription> model = ReadModelDescription(folder);
  if (!Accepted(model.status())) return;
  const VocabularySpec& vocabulary = model->vocabulary;
  for (const float number :
       {model->final_norm.epsilon, model->residual_scale, vocabulary.embedding_scale,
        vocabulary.logits_scale, vocabulary.logits_softcap}) {
    Require(std::isfinite(number));
  }
  Require(model->final_norm.epsilon > 0 && model->max_positions > 0 && !model->blocks.empty());
  const auto check = [&](const auto& layer) { CheckLayer(layer, *model); };
  for (const BlockSpec& block : model->blocks) {
    std::visit(check, block.mixer);
    std::visit(check, block.feed_forward);
  }
  Require(LayOutCache(*model).places.size() == model->blocks.size());
  Accepted(CheckRankLimits(*model, 2, ExpertPlacement::kSliced));
  Accepted(CheckRankLimits(*model, 3, ExpertPlacement::kWhole));
}

void CheckQuantization(const std::filesystem::path& folder, const ModuleNames& names) {
  const absl::StatusOr<QuantizationConfig> config = QuantizationConfig::Read(folder, names);
  if (!Accepted(config.status())) return;
  for (const char* module : kModules) {
    const absl::StatusOr<std::optional<Scheme>> scheme = config->SchemeOf(module);
    if (!Accepted(scheme.status()) || !*scheme) continue;
    Require((*scheme)->block_rows >= 0 && (*scheme)->block_columns >= 0);
  }
}

void CheckAdapter(const std::filesystem::path& folder, const ModuleNames& names) {
  absl::StatusOr<PeftConfig> config = PeftConfig::Read(folder, names);
  if (!Accepted(config.status())) return;
  Require(config->invocation_tokens().empty() || config->task() == AdapterTask::kGenerate);
  if (config->task() == AdapterTask::kEmbed) config->SetBare(names.body);
  for (const char* module : kModules) {
    const absl::StatusOr<PeftConfig::Scaling> scaling = config->ScalingOf(module);
    if (Accepted(scaling.status())) Require(scaling->rank > 0 && std::isfinite(scaling->scale));
    Accepted(config->TargetsModule(module).status());
    config->TargetsParameter(module);
    config->SavesModule(module);
    for (const int32_t token : config->TrainedTokens(module)) Require(token >= 0);
  }
}

void CheckGeneration(const std::filesystem::path& folder) {
  const bool has_end_tokens = Accepted(ReadGenerationConfig(folder, false).status());
  const absl::StatusOr<GenerationConfig> config = ReadGenerationConfig(folder, true);
  if (!Accepted(config.status())) return;
  Require(has_end_tokens);
  for (const int32_t token : config->end_tokens) Require(token >= 0);
  const SamplingDefaults& defaults = config->defaults;
  Require(defaults.max_tokens.value_or(1) > 0 && defaults.top_k.value_or(0) >= -1);
  for (const float share : {defaults.top_p.value_or(1), defaults.min_p.value_or(0)}) {
    Require(share >= 0 && share <= 1);
  }
  const float temperature = defaults.temperature.value_or(1);
  const float penalty = defaults.repetition_penalty.value_or(1);
  Require(std::isfinite(temperature) && temperature >= 0 && std::isfinite(penalty) && penalty > 0);
}

}  // namespace

void Fuzz(std::string_view input) {
  const ModuleNames& names = SomeNames();
  const std::filesystem::path folder = WriteScratchFile("config.json", input);
  CheckModel(folder);
  CheckQuantization(folder, names);
  CheckAdapter(WriteScratchFile(PeftConfig::kFile, input), names);
  CheckGeneration(WriteScratchFile(kGenerationConfigFile, input));
}

}  // namespace loraplex
