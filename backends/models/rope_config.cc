#include "backends/models/rope_config.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

namespace loraplex {
namespace {

// Every scaling slows some frequencies by a factor. This says how far to slow the one of pair i,
// from 0 (not at all) to 1 (by the whole factor).
using Slowing = std::function<double(int64_t i, double frequency)>;

constexpr double kTurn = 2 * std::numbers::pi;

// By the turns that a pair makes in the context that the model was trained on.
Slowing Llama3(const ConfigFields& scaling, double trained) {
  const double few = scaling.Positive("low_freq_factor");
  const double many = scaling.Positive("high_freq_factor");
  if (many < few) scaling.Fail("high_freq_factor", "is below low_freq_factor");
  return [=](int64_t, double frequency) {
    const double turns = trained * frequency / kTurn;
    return turns >= many ? 0 : std::min((many - turns) / (many - few), 1.0);
  };
}

// The same idea, but linear in the pair's index.
Slowing Yarn(const ConfigFields& scaling, double trained, double head_dim, double theta) {
  const auto pair_with = [&](const char* key, double default_turns) {
    const double turns = scaling.IsOn(key) ? scaling.Positive(key) : default_turns;
    return head_dim * std::log(trained / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_with("beta_fast", 32);
  double last = pair_with("beta_slow", 1);
  if (scaling.Flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_dim - 1);
  const double length = last == first ? 0.001 : last - first;
  return [=](int64_t i, double) { return std::clamp((i - first) / length, 0.0, 1.0); };
}

double YarnAmplitude(const ConfigFields& scaling, double factor) {
  const auto grown = [&](double rate) { return 1 + 0.1 * rate * std::log(std::max(factor, 1.0)); };
  const bool as_ratio = scaling.IsOn("mscale") && scaling.IsOn("mscale_all_dim");
  return scaling.Number("attention_factor", as_ratio ? grown(scaling.Number("mscale")) /
                                                           grown(scaling.Number("mscale_all_dim"))
                                                     : grown(1));
}

}  // namespace

RopeConfig ReadRopeConfig(const ConfigFields& fields, int64_t head_dim, double default_theta,
                          int64_t max_positions) {
  const std::string scaling_key = fields.IsOn("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const ConfigFields scaling = fields.Object(scaling_key);
  for (const ConfigFields& holder : {fields, scaling}) {
    if (holder.Number("partial_rotary_factor", 1) != 1) {
      holder.Fail("partial_rotary_factor", "is not supported");
    }
  }
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (scaling.Has(layer_type)) scaling.Fail(layer_type, "RoPE by layer type is not supported");
  }
  const double theta = scaling.Positive("rope_theta", fields.Positive("rope_theta", default_theta));
  const std::string type_key = scaling.Has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.Text(type_key, "default");
  const std::string trained_key = "original_max_position_embeddings";
  const double trained = fields.Count(trained_key, scaling.Count(trained_key, max_positions));

  RopeConfig config{.max_positions = static_cast<int32_t>(max_positions)};
  double factor = 1;
  Slowing slowing = [](int64_t, double) { return 1.0; };
  if (type == "linear") {
    factor = scaling.Positive("factor");
  } else if (type == "llama3") {
    factor = scaling.Positive("factor");
    slowing = Llama3(scaling, trained);
  } else if (type == "yarn") {
    factor = scaling.Positive("factor", max_positions / trained);
    slowing = Yarn(scaling, trained, head_dim, theta);
    config.rotary.amplitude = static_cast<float>(YarnAmplitude(scaling, factor));
    // Users switch yarn on for a longer context, and leave max_position_embeddings as it was.
    config.max_positions =
        static_cast<int32_t>(std::clamp<double>(trained * factor, max_positions, INT32_MAX));
  } else if (type != "default") {
    scaling.Fail(type_key, "is not supported; Loraplex runs default, linear, llama3 and yarn");
  }

  for (int64_t i = 0; i < head_dim / 2; ++i) {
    // In float32, as in transformers: far positions magnify the last bit.
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(head_dim);
    const float frequency = 1 / std::pow(static_cast<float>(theta), exponent);
    const double share = slowing(i, frequency);
    config.rotary.frequencies.push_back(
        static_cast<float>(frequency * (1 - share) + frequency / factor * share));
  }
  const auto has_finite_angles = [&](float frequency) {
    return std::isfinite(frequency * static_cast<float>(config.max_positions));
  };
  if (!std::isfinite(config.rotary.amplitude) ||
      !std::ranges::all_of(config.rotary.frequencies, has_finite_angles)) {
    fields.Fail(fields.Has(scaling_key) ? scaling_key : "rope_theta",
                "gives rotations that are not finite");
  }
  return config;
}

}  // namespace loraplex
