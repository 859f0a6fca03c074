#ifndef LORAPLEX_SERVER_TEXT_TASKS_EMBEDDING_CONFIG_H_
#define LORAPLEX_SERVER_TEXT_TASKS_EMBEDDING_CONFIG_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace loraplex {

// An EmbeddingConfig says how sentence-transformers turns a text into a vector with one folder. The
// defaults are for a folder that does not say.
struct EmbeddingConfig {
  // A text is tokenized as it is, or goes through the chat template as a user's message, whose
  // content is a string or a list of one part.
  enum class Form { kText, kChat, kChatOfParts };

  // Returns a text that differs for any two configs that do.
  std::string Fingerprint() const;

  bool operator==(const EmbeddingConfig&) const = default;

  Form form = Form::kText;
  bool add_generation_prompt = false;
  // A prompt goes before a text, or is the system message of a chat. This maps names to prompts.
  std::map<std::string, std::string> prompts;
  // This prompt is for a request that names none.
  std::string default_prompt;
  // A longer input is cut to this many tokens. It loses its end, unless `keeps_end`.
  int32_t max_tokens = INT32_MAX;
  bool keeps_end = false;
  // The vector is the mean of the tokens' states, or else the last token's state.
  bool takes_mean = false;
  // Whether the mean includes the tokens of the prompt before a text.
  bool includes_prompt = true;
  bool normalizes = true;
  // The vector keeps this many values. Unlike a request's, this cut comes after normalizing.
  int32_t dimensions = INT32_MAX;
};

// Reads the files that sentence-transformers saves, or returns nothing if `folder` has no
// modules.json. For whatever would not be applied exactly, it returns INVALID_ARGUMENT, which names
// the file and the field or module.
absl::StatusOr<std::optional<EmbeddingConfig>> ReadEmbeddingConfig(
    const std::filesystem::path& folder);

// Returns INVALID_ARGUMENT if `folder` has a config.json that lets tokens attend to later ones.
absl::Status CheckAttentionIsCausal(const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TASKS_EMBEDDING_CONFIG_H_
