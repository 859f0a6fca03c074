#ifndef LORAPLEX_SERVER_TEXT_CHAT_FILES_H_
#define LORAPLEX_SERVER_TEXT_CHAT_FILES_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

// What a chat template needs from the files that transformers saves with a tokenizer.
namespace loraplex {

struct TemplateSource {
  std::string origin;  // for errors
  std::string text;
};

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& path);

// From chat_template.jinja, or else from tokenizer_config.json. Nothing if neither has one.
absl::StatusOr<std::optional<TemplateSource>> FindTemplateSource(
    const std::filesystem::path& folder);

// The text of each special token by its name, such as bos_token. One that is set to null has none.
using SpecialTokens = std::map<std::string, std::optional<std::string>>;

// Puts the tokens that `folder` names into `tokens`, over those that are there.
absl::Status ReadSpecialTokens(const std::filesystem::path& folder, SpecialTokens& tokens);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_CHAT_FILES_H_
