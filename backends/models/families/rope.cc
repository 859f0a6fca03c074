#include "backends/models/families/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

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

double YarnGrowth(double factor, double rate) {
  return 1 + 0.1 * rate * std::log(std::max(factor, 1.0));
}

double YarnAmplitude(const ConfigFields& scaling, double factor) {
  const auto grown = [&](double rate) { return YarnGrowth(factor, rate); };
  const bool as_ratio = scaling.IsOn("mscale") && scaling.IsOn("mscale_all_dim");
  return scaling.Number("attention_factor", as_ratio ? grown(scaling.Number("mscale")) /
                                                           grown(scaling.Number("mscale_all_dim"))
                                                     : grown(1));
}

constexpr char kShare[] = "partial_rotary_factor";
constexpr char kTrainedContext[] = "original_max_position_embeddings";

std::string TypeKey(const ConfigFields& settings) {
  return settings.Has("rope_type") ? "rope_type" : "type";
}

// In float32, as in transformers: far positions magnify the last bit.
float Wavelength(double theta, int64_t pair, int64_t width) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(width);
  return std::pow(static_cast<float>(theta), exponent);
}

void CheckFinite(const ConfigFields& fields, const RotarySpec& rotary) {
  const auto has_finite_angles = [](float frequency) {
    return std::isfinite(frequency * static_cast<float>(INT32_MAX));
  };
  if (std::isfinite(rotary.amplitude) &&
      std::ranges::all_of(rotary.frequencies, has_finite_angles) &&
      std::ranges::all_of(rotary.long_frequencies, has_finite_angles)) {
    return;
  }
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (fields.IsOn(key)) fields.Fail(key, "gives rotations that are not finite");
  }
  fields.Fail("rope_theta", "gives rotations that are not finite");
}

// Returns the share of a head that turns.
double Share(const ConfigFields& fields, const ConfigFields& scaling) {
  const ConfigFields& holder = scaling.Has(kShare) ? scaling : fields;
  const double share = holder.Positive(kShare, 1);
  if (share > 1) holder.Fail(kShare, "is above 1");
  return std::min(share, 1.0);
}

int64_t PartialWidth(const ConfigFields& fields, const ConfigFields& scaling, int64_t head_dim) {
  const auto width = static_cast<int64_t>(head_dim * Share(fields, scaling));
  if (width % 2 != 0) {
    (scaling.Has(kShare) ? scaling : fields).Fail(kShare, "must take an even part of a head");
  }
  return width;
}

int64_t WholeWidth(const ConfigFields& fields, const ConfigFields& scaling, int64_t head_dim) {
  for (const ConfigFields& holder : {fields, scaling}) {
    if (holder.Number(kShare, 1) != 1) holder.Fail(kShare, "is not supported");
  }
  return head_dim;
}

// Turns `width` elements of a head. `default_theta` holds unless `scaling` has a base of its own.
RotarySpec ReadScaled(const ConfigFields& fields, const ConfigFields& scaling, int64_t width,
                      double default_theta, double trained) {
  const double theta = scaling.Positive("rope_theta", default_theta);
  const std::string type = scaling.Text(TypeKey(scaling), "default");
  RotarySpec rotary;
  double factor = 1;
  Slowing slowing = [](int64_t, double) { return 1.0; };
  if (type == "linear") {
    factor = scaling.Positive("factor");
  } else if (type == "llama3") {
    factor = scaling.Positive("factor");
    slowing = Llama3(scaling, trained);
  } else if (type == "yarn") {
    factor = scaling.Positive("factor", fields.Count("max_position_embeddings") / trained);
    slowing = Yarn(scaling, trained, width, theta);
    rotary.amplitude = static_cast<float>(YarnAmplitude(scaling, factor));
    // Users switch yarn on for a longer context, and leave max_position_embeddings as it was.
    rotary.max_positions = static_cast<int32_t>(std::min<double>(trained * factor, INT32_MAX));
  } else if (type != "default") {
    scaling.Fail(TypeKey(scaling),
                 "is not supported; this family runs default, linear, llama3 and yarn");
  }
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    const float frequency = 1 / Wavelength(theta, pair, width);
    const double share = slowing(pair, frequency);
    rotary.frequencies.push_back(
        static_cast<float>(frequency * (1 - share) + frequency / factor * share));
  }
  CheckFinite(fields, rotary);
  return rotary;
}

int64_t TrainedContext(const ConfigFields& fields, const ConfigFields& scaling) {
  return scaling.Count(kTrainedContext, fields.Count("max_position_embeddings"));
}

RotarySpec ReadForAllLayers(const ConfigFields& fields, const ConfigFields& scaling,
                            int64_t width) {
  return ReadScaled(fields, scaling, width, fields.Positive("rope_theta", 1e4),
                    fields.Count(kTrainedContext, TrainedContext(fields, scaling)));
}

const char* LayerType(bool slides) { return slides ? "sliding_attention" : "full_attention"; }

}  // namespace

ConfigFields RopeSettings(const ConfigFields& fields) {
  const ConfigFields settings =
      fields.Object(fields.IsOn("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (settings.Has(layer_type))
      settings.Fail(layer_type, "this family has no RoPE by layer type");
  }
  return settings;
}

RotarySpec ReadRope(const ConfigFields& fields, int64_t head_dim) {
  const ConfigFields scaling = RopeSettings(fields);
  return ReadForAllLayers(fields, scaling, WholeWidth(fields, scaling, head_dim));
}

RotarySpec ReadPartialRope(const ConfigFields& fields, int64_t head_dim) {
  const ConfigFields scaling = RopeSettings(fields);
  return ReadForAllLayers(fields, scaling, PartialWidth(fields, scaling, head_dim));
}

RotarySpec ReadRopeOfLayer(const ConfigFields& fields, int64_t head_dim, bool slides,
                           double sliding_theta) {
  const ConfigFields by_type = fields.Object("rope_parameters");
  // Releases of transformers disagree on which layers such settings are for.
  if (fields.IsOn("rope_parameters") && !by_type.Has("full_attention") &&
      !by_type.Has("sliding_attention")) {
    fields.Fail("rope_parameters", "must hold full_attention's and sliding_attention's settings");
  }
  const ConfigFields own = by_type.Object(LayerType(slides));
  const double theta =
      own.Positive("rope_theta", slides ? sliding_theta : fields.Positive("rope_theta", 1e4));
  const ConfigFields scaling = !slides && fields.IsOn("rope_scaling") ? RopeSettings(fields) : own;
  return ReadScaled(fields, scaling, WholeWidth(fields, scaling, head_dim), theta,
                    TrainedContext(fields, scaling));
}

RotarySpec ReadProportionalRope(const ConfigFields& fields, int64_t head_dim, bool slides) {
  if (fields.IsOn("rope_scaling")) fields.Fail("rope_scaling", "must be given as rope_parameters");
  const ConfigFields own = fields.Object("rope_parameters").Object(LayerType(slides));
  const double theta = own.Positive("rope_theta");
  if (own.Text(TypeKey(own)) != "proportional") {
    return ReadScaled(fields, own, WholeWidth(fields, own, head_dim), theta,
                      TrainedContext(fields, own));
  }
  const auto turning = static_cast<int64_t>(Share(fields, own) * head_dim / 2);
  const auto factor = static_cast<float>(own.Positive("factor", 1));
  RotarySpec rotary{.frequencies = std::vector<float>(head_dim / 2)};
  for (int64_t pair = 0; pair < turning; ++pair) {
    rotary.frequencies[pair] = 1 / Wavelength(theta, pair, head_dim) / factor;
  }
  CheckFinite(fields, rotary);
  return rotary;
}

RotarySpec ReadLongRope(const ConfigFields& fields, int64_t head_dim) {
  const ConfigFields scaling = RopeSettings(fields);
  const int64_t width = PartialWidth(fields, scaling, head_dim);
  const double theta = scaling.Positive("rope_theta", fields.Positive("rope_theta", 1e4));
  const auto slowed_by = [&](std::vector<float> factors) {
    for (int64_t pair = 0; pair < std::ssize(factors); ++pair) {
      factors[pair] = 1 / (factors[pair] * Wavelength(theta, pair, width));
    }
    return factors;
  };
  const auto factors_in = [&](const std::string& key) {
    std::vector<float> factors = scaling.Positives(key);
    if (std::ssize(factors) != width / 2) {
      scaling.Fail(key, absl::StrCat("must hold ", width / 2, " numbers"));
    }
    return factors;
  };

  RotarySpec rotary;
  const std::string type = scaling.Text(TypeKey(scaling), "default");
  // The last two are LongRoPE's names in early releases of Phi-3.
  if (type == "longrope" || type == "su" || type == "yarn") {
    const int64_t trained = fields.Count(kTrainedContext, TrainedContext(fields, scaling));
    const double factor =
        scaling.Positive("factor", 1.0 * fields.Count("max_position_embeddings") / trained);
    rotary.frequencies = slowed_by(factors_in("short_factor"));
    rotary.long_frequencies = slowed_by(factors_in("long_factor"));
    rotary.short_context = static_cast<int32_t>(trained);
    rotary.amplitude = static_cast<float>(scaling.Number(
        "attention_factor", factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(trained)) : 1));
  } else if (type == "default") {
    rotary.frequencies = slowed_by(std::vector<float>(width / 2, 1));
  } else {
    scaling.Fail(TypeKey(scaling), "is not supported; this family runs default and longrope");
  }
  CheckFinite(fields, rotary);
  return rotary;
}

double ScoreGainOfRope(const ConfigFields& fields) {
  constexpr char kRate[] = "mscale_all_dim";
  constexpr double kMaxGrowth = 1e6;
  const ConfigFields scaling = RopeSettings(fields);
  if (scaling.Text(TypeKey(scaling), "default") == "default" || !scaling.IsOn(kRate)) return 1;
  const double growth = YarnGrowth(scaling.Positive("factor"), scaling.Positive(kRate));
  if (growth <= kMaxGrowth) return growth * growth;
  scaling.Fail(kRate, "is too large");
  return 1;
}

}  // namespace loraplex
