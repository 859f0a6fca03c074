#include "server/text/chat_files.h"

#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/strip.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "server/text/jinja/limits.h"

namespace loraplex {
namespace {

using nlohmann::json;

// Several templates are an object, or a list of {"name": ..., "template": ...}.
json NamedTemplate(const json& templates, const char* name) {
  const json* chosen = &MemberOrNull(templates, name);
  for (const json& entry : templates) {
    if (MemberOrNull(entry, "name") == name) chosen = &MemberOrNull(entry, "template");
  }
  return *chosen;
}

// The template that a processor of transformers 4 saved, if the folder has one.
absl::StatusOr<std::optional<TemplateSource>> ReadProcessorTemplate(
    const std::filesystem::path& folder) {
  constexpr char kFile[] = "chat_template.json";
  const absl::StatusOr<json> document = ReadJsonObject(folder / kFile);
  if (absl::IsNotFound(document.status())) return std::nullopt;
  RETURN_IF_ERROR(document.status());
  const json& text = MemberOrNull(*document, "chat_template");
  if (!text.is_string()) return Invalid(kFile, ": chat_template: not a string");
  return TemplateSource{absl::StrCat(kFile, ": chat_template"), text.get<std::string>()};
}

}  // namespace

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, jinja::kMaxSourceBytes));
  // A byte order mark is the editor's, and no part of the prompt.
  return TemplateSource{path.filename().string(), std::string(absl::StripPrefix(text, "\uFEFF"))};
}

absl::StatusOr<std::optional<TemplateSource>> FindTemplateSource(
    const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(folder));
  // A model for text alone has no processor. An adapter's folder does not say what its model is.
  if (config.model.is_null() || config.model.contains("vision_config")) {
    ASSIGN_OR_RETURN(std::optional<TemplateSource> source, ReadProcessorTemplate(folder));
    if (source) return source;
  }

  absl::StatusOr<TemplateSource> file = ReadTemplateFile(folder / "chat_template.jinja");
  if (file.ok()) return *std::move(file);
  if (!absl::IsNotFound(file.status())) return file.status();

  const json& templates = MemberOrNull(config.settings, "chat_template");
  if (templates.is_null()) return std::nullopt;
  const std::string origin = "tokenizer_config.json: chat_template";
  const json& text = templates.is_string() ? templates : NamedTemplate(templates, "default");
  if (!text.is_string()) {
    return Invalid(origin, ": neither a string nor a list with a template named \"default\"");
  }
  return TemplateSource{origin, text.get<std::string>()};
}

absl::StatusOr<std::optional<TemplateSource>> FindToolTemplateSource(
    const std::filesystem::path& folder) {
  absl::StatusOr<TemplateSource> file =
      ReadTemplateFile(folder / "additional_chat_templates/tool_use.jinja");
  if (file.ok()) return *std::move(file);
  if (!absl::IsNotFound(file.status())) return file.status();
  // A template file takes the place of all templates in the config.
  if (std::error_code error; std::filesystem::exists(folder / "chat_template.jinja", error)) {
    return std::nullopt;
  }
  ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(folder));
  const json text = NamedTemplate(MemberOrNull(config.settings, "chat_template"), "tool_use");
  if (!text.is_string()) return std::nullopt;
  return TemplateSource{"tokenizer_config.json: chat_template tool_use", text.get<std::string>()};
}

absl::StatusOr<std::string> ReadResponseTemplate(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const TokenizerConfig config, ReadTokenizerConfig(folder));
  const json& found = MemberOrNull(config.settings, "response_template");
  return found.is_null() ? "" : found.dump();
}

}  // namespace loraplex
