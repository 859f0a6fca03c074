// The input is read as a model's config.json, as its quantization settings, as PEFT's
// adapter_config.json and as generation_config.json. What is accepted must be fit to compute with.

#include <cmath>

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

void CheckAttention(const AttentionSpec& attention, int32_t max_positions) {
  const RotarySpec& rotary = attention.rotary;
  const ScoreRule& scores = attention.scores;
  Require(attention.kv_heads > 0 && attention.heads % attention.kv_heads == 0);
  Require(attention.head_dim >= 2 * std::ssize(rotary.frequencies));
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
  for (const BlockSpec& block : model->blocks) {
    CheckAttention(block.attention, model->max_positions);
    const auto* mixture = std::get_if<MoeSpec>(&block.feed_forward);
    Require(!mixture || (mixture->top_k > 0 && mixture->top_k <= mixture->experts()));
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
  const absl::StatusOr<PeftConfig> config = PeftConfig::Read(folder, names);
  if (!Accepted(config.status())) return;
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
