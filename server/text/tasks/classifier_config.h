#ifndef LORAPLEX_SERVER_TEXT_TASKS_CLASSIFIER_CONFIG_H_
#define LORAPLEX_SERVER_TEXT_TASKS_CLASSIFIER_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

enum class ProblemType { kSingleLabel, kMultiLabel, kRegression };

// Returns the name that transformers has for `type`.
std::string_view NameOf(ProblemType type);

// A ClassifierConfig holds what PEFT's own files do not say of a head: what its outputs mean, and
// which token it reads.
struct ClassifierConfig {
  // Returns a text that differs for any two configs that do.
  std::string Fingerprint() const;

  // These name the head's outputs. The list is empty if nothing names them.
  std::vector<std::string> labels;
  ProblemType problem_type = ProblemType::kSingleLabel;
  // transformers classifies a sequence by its last token that is not this one.
  std::optional<int32_t> pad_token;
};

// Returns the pad token that transformers finds in a model's config.json, if it finds any.
std::optional<int32_t> ReadModelPadToken(const std::filesystem::path& folder);

// Reads the config.json that a trainer may have saved beside an adapter. `pad_token` holds unless
// that file has a pad_token_id. An error is INVALID_ARGUMENT, and names the file and the field.
absl::StatusOr<ClassifierConfig> ReadClassifierConfig(const std::filesystem::path& folder,
                                                      std::optional<int32_t> pad_token);

// These are the fields of a manifest entry that take the place of config.json's.
inline constexpr std::string_view kClassifierFields[] = {"labels", "problem_type", "pad_token_id"};

// Changes `config` as `fields` says, which is the text of a JSON object of kClassifierFields.
absl::Status OverrideClassifierConfig(std::string_view fields, ClassifierConfig& config);

// Gives `config` a label for each of a head's `outputs`, with transformers' names if it has none.
// Returns INVALID_ARGUMENT if it has another number.
absl::Status FitLabels(int32_t outputs, ClassifierConfig& config);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TASKS_CLASSIFIER_CONFIG_H_
