#ifndef LORAPLEX_SERVER_TEXT_CHAT_FILES_H_
#define LORAPLEX_SERVER_TEXT_CHAT_FILES_H_

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/text/tokenizer_config.h"

// These functions find the text of a chat template among the files that transformers saves.
namespace loraplex {

struct TemplateSource {
  // Names the file, and the key within it, in error messages.
  std::string origin;
  std::string text;
};

// Reads a file that holds nothing but a template. Returns NOT_FOUND if it is missing.
absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& path);

// Returns the template that transformers would use for `folder`, or nothing if it has none. The
// places are chat_template.json, chat_template.jinja and tokenizer_config.json, in that order. Only
// the processor of a multimodal model reads the first, so it is skipped for any other model.
absl::StatusOr<std::optional<TemplateSource>> FindTemplateSource(
    const std::filesystem::path& folder);

// Returns the template named tool_use, which transformers prefers for a conversation with tools, or
// nothing if `folder` has none.
absl::StatusOr<std::optional<TemplateSource>> FindToolTemplateSource(
    const std::filesystem::path& folder);

// Returns the JSON of the folder's response template, or an empty string if it has none.
absl::StatusOr<std::string> ReadResponseTemplate(const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_CHAT_FILES_H_
