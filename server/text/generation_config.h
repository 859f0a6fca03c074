#ifndef LORAPLEX_SERVER_TEXT_GENERATION_CONFIG_H_
#define LORAPLEX_SERVER_TEXT_GENERATION_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

inline constexpr char kGenerationConfigFile[] = "generation_config.json";

// The values that a request gets for the sampling fields that it leaves out. Each one lies within
// the range that its field allows.
struct SamplingDefaults {
  std::optional<int32_t> max_tokens;
  std::optional<float> temperature;
  std::optional<int32_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

struct GenerationConfig {
  std::vector<int32_t> end_tokens;
  SamplingDefaults defaults;
};

// Reads the generation_config.json of a model or an adapter. The defaults are read only if
// `with_defaults` is set. The result is empty if `folder` has no such file. An error is
// INVALID_ARGUMENT, and names the file and the field.
absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder,
                                                      bool with_defaults);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GENERATION_CONFIG_H_
