#include "server/text/chat_files.h"

#include <string_view>
#include <utility>

#include "absl/strings/strip.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "server/text/jinja/limits.h"
#include "server/text/tokenizer_files.h"

namespace loraplex {
namespace {

using nlohmann::json;

constexpr const char* kConfig = "tokenizer_config.json";

// An empty object if the file is missing.
absl::StatusOr<json> ReadOptional(const std::filesystem::path& path) {
  absl::StatusOr<json> document = ReadJsonObject(path, kMaxTokenizerFileBytes);
  if (absl::IsNotFound(document.status())) return json::object();
  return document;
}

// Null if `object` is something else or lacks the member.
const json& Member(const json& object, std::string_view name) {
  static const json null;
  const auto member = object.find(name);
  return member == object.end() ? null : *member;
}

// Of several templates by name, the one for a conversation without tools.
json DefaultTemplate(const json& templates) {
  if (templates.is_string()) return templates;
  const json* chosen = &Member(templates, "default");
  for (const json& entry : templates) {
    if (Member(entry, "name") == "default") chosen = &Member(entry, "template");
  }
  return *chosen;
}

// A token is its text, or an object that holds it. Settings such as add_bos_token are neither.
void AddNamedTokens(const json& document, SpecialTokens& tokens) {
  const auto add = [&](const std::string& name, const json& token) {
    const json& text = token.is_object() ? Member(token, "content") : token;
    if (text.is_string()) tokens[name] = text.get<std::string>();
    if (token.is_null()) tokens[name] = std::nullopt;
  };
  for (const auto& [name, token] : document.items()) {
    if (name.ends_with("_token")) add(name, token);
  }
  if (const json& extra = Member(document, "extra_special_tokens"); extra.is_object()) {
    for (const auto& [name, token] : extra.items()) add(name, token);
  }
}

// What a tokenizer class of transformers assumes for a token that no file names.
void AddDefaultTokens(const json& tokenizer_class, SpecialTokens& tokens) {
  struct Default {
    std::string_view tokenizer_class;
    const char* name;
    const char* text;
  };
  constexpr Default kDefaults[] = {
      {"LlamaTokenizer", "bos_token", "<s>"},
      {"LlamaTokenizer", "eos_token", "</s>"},
      {"LlamaTokenizer", "unk_token", "<unk>"},
      {"GPT2Tokenizer", "bos_token", "<|endoftext|>"},
      {"GPT2Tokenizer", "eos_token", "<|endoftext|>"},
      {"GPT2Tokenizer", "unk_token", "<|endoftext|>"},
      {"Qwen2Tokenizer", "eos_token", "<|endoftext|>"},
      {"Qwen2Tokenizer", "pad_token", "<|endoftext|>"},
      {"Qwen2Tokenizer", "unk_token", "<|endoftext|>"},
  };
  if (!tokenizer_class.is_string()) return;
  const std::string_view name =
      absl::StripSuffix(tokenizer_class.get_ref<const std::string&>(), "Fast");
  for (const Default& token : kDefaults) {
    if (token.tokenizer_class == name) tokens.try_emplace(token.name, token.text);
  }
}

}  // namespace

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, jinja::kMaxSourceBytes));
  // A byte order mark is the editor's, and no part of the prompt.
  return TemplateSource{path.filename().string(), std::string(absl::StripPrefix(text, "\uFEFF"))};
}

absl::StatusOr<std::optional<TemplateSource>> FindTemplateSource(
    const std::filesystem::path& folder) {
  absl::StatusOr<TemplateSource> file = ReadTemplateFile(folder / "chat_template.jinja");
  if (file.ok()) return *std::move(file);
  if (!absl::IsNotFound(file.status())) return file.status();

  ASSIGN_OR_RETURN(const json config, ReadOptional(folder / kConfig));
  const json& templates = Member(config, "chat_template");
  if (templates.is_null()) return std::nullopt;
  const std::string origin = absl::StrCat(kConfig, ": chat_template");
  const json& text = DefaultTemplate(templates);
  if (!text.is_string()) {
    return Invalid(origin, ": neither a string nor a list with a template named \"default\"");
  }
  return TemplateSource{origin, text.get<std::string>()};
}

absl::Status ReadSpecialTokens(const std::filesystem::path& folder, SpecialTokens& tokens) {
  ASSIGN_OR_RETURN(const json config, ReadOptional(folder / kConfig));
  AddNamedTokens(config, tokens);
  // transformers reads the map only in a folder that lacks this, and lets it prevail there.
  if (!config.contains("added_tokens_decoder")) {
    ASSIGN_OR_RETURN(const json map, ReadOptional(folder / "special_tokens_map.json"));
    AddNamedTokens(map, tokens);
  }
  AddDefaultTokens(Member(config, "tokenizer_class"), tokens);
  return absl::OkStatus();
}

}  // namespace loraplex
