#include "server/text/generation_config.h"

#include <cmath>
#include <type_traits>

#include "common/json_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using nlohmann::json;

// Null is a field that is not set.
template <typename Number>
absl::StatusOr<std::optional<Number>> ReadNumber(const json& value, const char* name, double low,
                                                 double high) {
  if (value.is_null()) return std::optional<Number>();
  const double number = value.is_number() ? value.get<double>() : NAN;
  constexpr bool kWhole = std::is_integral_v<Number>;
  if (number >= low && number <= high && (!kWhole || number == std::trunc(number))) {
    return std::optional(static_cast<Number>(number));
  }
  return Invalid(kGenerationConfigFile, ": ", name, ": must be a ", kWhole ? "whole " : "",
                 "number from ", low, " to ", high, ", not ", Excerpt(value));
}

absl::StatusOr<SamplingDefaults> ReadDefaults(json& file) {
  SamplingDefaults defaults;
  absl::Status status;
  const auto read = [&]<typename Number>(const char* name, double low, double high,
                                         std::optional<Number>& field) {
    const auto number = ReadNumber<Number>(file[name], name, low, high);
    status.Update(number.status());
    if (number.ok()) field = *number;
  };
  read("max_new_tokens", 1, INT32_MAX, defaults.max_tokens);
  read("temperature", 0, 1e30, defaults.temperature);
  read("top_k", -1, INT32_MAX, defaults.top_k);
  read("top_p", 0, 1, defaults.top_p);
  read("min_p", 0, 1, defaults.min_p);
  read("repetition_penalty", 0.01, 100, defaults.repetition_penalty);
  RETURN_IF_ERROR(status);
  if (const json& samples = file["do_sample"]; samples.is_boolean()) {
    defaults.temperature = samples.get<bool>() ? defaults.temperature.value_or(1) : 0;
  } else if (!samples.is_null()) {
    return Invalid(kGenerationConfigFile, ": do_sample: must be true or false");
  }
  return defaults;
}

}  // namespace

absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder,
                                                      bool with_defaults) {
  GenerationConfig config;
  absl::StatusOr<json> file = ReadJsonObject(folder / kGenerationConfigFile);
  if (absl::IsNotFound(file.status())) return config;
  RETURN_IF_ERROR(file.status());
  // A number iterates as itself.
  for (const json& value : (*file)["eos_token_id"]) {
    ASSIGN_OR_RETURN(const auto token, ReadNumber<int32_t>(value, "eos_token_id", 0, INT32_MAX));
    if (token) config.end_tokens.push_back(*token);
  }
  if (!with_defaults) return config;
  const absl::StatusOr<SamplingDefaults> defaults = ReadDefaults(*file);
  if (!defaults.ok()) {
    return Invalid(defaults.status().message(), "; mend it, or use --generation_config=none");
  }
  config.defaults = *defaults;
  return config;
}

}  // namespace loraplex
