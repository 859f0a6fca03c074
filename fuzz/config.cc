// The input is read as a model's config.json, as its quantization settings, as PEFT's
// adapter_config.json and as generation_config.json. What is accepted must be fit to compute with.

#include <cmath>

#include "backends/models/model_config.h"
#include "backends/peft/peft_config.h"
#include "backends/quantization/quantization_config.h"
#include "fuzz/target.h"
#include "server/text/generation_config.h"

namespace loraplex {
namespace {

constexpr const char* kModules[] = {"model.layers.0.self_attn.q_proj", "lm_head",
                                    "model.layers.1.block_sparse_moe.experts.0.w1",
                                    "model.embed_tokens"};

void CheckModel(const std::filesystem::path& folder) {
  const absl::StatusOr<ModelConfig> model = ReadModelConfig(folder);
  if (!Accepted(model.status())) return;
  for (const float number :
       {model->stream.norm_epsilon, model->stream.residual_scale, model->vocabulary.embedding_scale,
        model->vocabulary.logits_scale, model->rotary.amplitude}) {
    Require(std::isfinite(number));
  }
  Require(model->stream.norm_epsilon > 0 && model->max_positions > 0 && !model->blocks.empty());
  for (const float frequency : model->rotary.frequencies) {
    Require(std::isfinite(frequency * static_cast<float>(model->max_positions)));
  }
  for (const auto& [attention, feed_forward] : model->blocks) {
    Require(attention.kv_heads > 0 && attention.heads % attention.kv_heads == 0);
    Require(attention.head_dim == 2 * std::ssize(model->rotary.frequencies));
    Require(std::isfinite(attention.scale) && attention.scale > 0 && attention.window >= 0);
    const auto* mixture = std::get_if<MoeSpec>(&feed_forward);
    Require(!mixture || (mixture->top_k > 0 && mixture->top_k <= mixture->experts));
  }
  Accepted(CheckLayout(*model, 2, ExpertPlacement::kSliced));
  Accepted(CheckLayout(*model, 3, ExpertPlacement::kWhole));
}

void CheckQuantization(const std::filesystem::path& folder) {
  const absl::StatusOr<QuantizationConfig> config = QuantizationConfig::Read(folder);
  if (!Accepted(config.status())) return;
  for (const char* module : kModules) {
    const absl::StatusOr<std::optional<Scheme>> scheme = config->SchemeOf(module);
    if (!Accepted(scheme.status()) || !*scheme) continue;
    Require((*scheme)->block_rows >= 0 && (*scheme)->block_columns >= 0);
  }
}

void CheckAdapter(const std::filesystem::path& folder) {
  const absl::StatusOr<PeftConfig> config = PeftConfig::Read(folder);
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
  const std::filesystem::path folder = WriteScratchFile("config.json", input);
  CheckModel(folder);
  CheckQuantization(folder);
  CheckAdapter(WriteScratchFile(PeftConfig::kFile, input));
  CheckGeneration(WriteScratchFile(kGenerationConfigFile, input));
}

}  // namespace loraplex
