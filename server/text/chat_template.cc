#include "server/text/chat_template.h"

#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "common/printable.h"
#include "common/status_macros.h"
#include "server/text/chat_files.h"
#include "server/text/jinja/strings.h"
#include "server/text/jinja/template.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

using jinja::Text;

// To continue a message, transformers ends it with this and cuts the prompt there. The space shows
// whether the template trims messages.
constexpr std::string_view kCutMark = "CONTINUE_FINAL_MESSAGE_TAG ";

// Linear in the conversation, with room to spare for every published template.
jinja::Limits LimitsFor(std::span<const ChatMessage> messages, const ChatOptions& options) {
  const int64_t count = std::ssize(messages);
  int64_t bytes = 0;
  for (const auto& [role, content, name] : messages) {
    bytes += std::ssize(role) + std::ssize(content) + (name ? std::ssize(*name) : 0);
  }
  for (const auto& [name, value] : options.variables) {
    if (const auto* text = std::get_if<std::string>(&value)) bytes += std::ssize(*text);
  }
  return {.steps = 10'000'000 + 2000 * count + 8 * bytes,
          .memory_bytes = (32 << 20) + 4096 * count + 16 * bytes,
          .output_bytes = (1 << 20) + 1024 * count + 8 * bytes};
}

absl::Status CheckConversation(std::span<const ChatMessage> messages, const ChatOptions& options) {
  if (messages.empty()) return Invalid("a conversation needs at least one message");
  if (options.add_generation_prompt && options.continue_final_message) {
    return Invalid("continue_final_message needs add_generation_prompt to be false");
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    const auto& [role, content, name] = messages[i];
    if (!IsUtf8(role) || !IsUtf8(content) || (name && !IsUtf8(*name))) {
      return Invalid("messages[", i, "]: not valid UTF-8");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<jinja::Value> ToValue(std::string_view name, const ChatVariable& variable) {
  for (const char* reserved :
       {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message"}) {
    if (name == reserved) return Invalid("the name is reserved");
  }
  if (const auto* text = std::get_if<std::string>(&variable)) {
    if (!IsUtf8(*text)) return Invalid("not valid UTF-8");
    return jinja::Value(Text{*text});
  }
  if (const auto* number = std::get_if<double>(&variable)) {
    if (!std::isfinite(*number)) return Invalid("not a finite number");
    return jinja::Value(*number);
  }
  if (const auto* integer = std::get_if<int64_t>(&variable)) return jinja::Value(*integer);
  if (const auto* boolean = std::get_if<bool>(&variable)) return jinja::Value(*boolean);
  return jinja::Value(jinja::None{});
}

jinja::Dict ToDict(const ChatMessage& message, std::string_view content) {
  jinja::Dict dict{{{Text{"role"}, Text{message.role}}, {Text{"content"}, Text{content}}}};
  if (message.name) dict.entries.push_back({Text{"name"}, Text{*message.name}});
  return dict;
}

absl::Status CutAfterFinalMessage(std::string_view content, std::string& prompt) {
  const size_t mark = prompt.rfind(jinja::StripRight(kCutMark));
  if (mark == std::string::npos ||
      jinja::Find(prompt, jinja::StripLeft(jinja::StripRight(content))) == std::string::npos) {
    return Invalid("continue_final_message: the chat template changes or drops the final message");
  }
  const std::string_view kept = std::string_view(prompt).substr(0, mark);
  const bool trims = !std::string_view(prompt).substr(mark).starts_with(kCutMark);
  prompt.resize(trims ? jinja::StripRight(kept).size() : mark);
  return absl::OkStatus();
}

}  // namespace

struct ChatTemplate::Parts {
  static absl::StatusOr<std::shared_ptr<const ChatTemplate>> Assemble(
      const TemplateSource& source, const std::filesystem::path& folder,
      const std::filesystem::path& base_folder) {
    absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source.text);
    RETURN_IF_ERROR(WithContext(parsed.status(), source.origin));
    SpecialTokens tokens;
    if (!base_folder.empty()) RETURN_IF_ERROR(ReadSpecialTokens(base_folder, tokens));
    RETURN_IF_ERROR(ReadSpecialTokens(folder, tokens));
    return std::shared_ptr<const ChatTemplate>(
        new ChatTemplate(std::make_unique<Parts>(Parts{*std::move(parsed), std::move(tokens)})));
  }

  jinja::Template body;
  SpecialTokens special_tokens;
};

absl::StatusOr<std::shared_ptr<const ChatTemplate>> ChatTemplate::FromFolder(
    const std::filesystem::path& folder, const std::filesystem::path& base_folder) {
  ASSIGN_OR_RETURN(const std::optional<TemplateSource> source, FindTemplateSource(folder));
  if (!source) return nullptr;
  return Parts::Assemble(*source, folder, base_folder);
}

absl::StatusOr<std::shared_ptr<const ChatTemplate>> ChatTemplate::FromFile(
    const std::filesystem::path& path, const std::filesystem::path& tokens_folder) {
  ASSIGN_OR_RETURN(const TemplateSource source, ReadTemplateFile(path));
  return Parts::Assemble(source, tokens_folder, {});
}

absl::StatusOr<std::shared_ptr<const ChatTemplate>> ChatTemplate::WithTokensOf(
    const std::filesystem::path& folder) const {
  auto parts = std::make_unique<Parts>(*parts_);
  RETURN_IF_ERROR(ReadSpecialTokens(folder, parts->special_tokens));
  return std::shared_ptr<const ChatTemplate>(new ChatTemplate(std::move(parts)));
}

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}

ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::string> ChatTemplate::Render(std::span<const ChatMessage> messages,
                                                 const ChatOptions& options) const {
  RETURN_IF_ERROR(CheckConversation(messages, options));
  std::vector<jinja::Dict> dicts;
  dicts.reserve(messages.size());
  for (const ChatMessage& message : messages) dicts.push_back(ToDict(message, message.content));
  std::string marked;
  if (options.continue_final_message) {
    marked = absl::StrCat(messages.back().content, kCutMark);
    dicts.back() = ToDict(messages.back(), marked);
  }
  std::vector<jinja::Value> list;
  list.reserve(dicts.size());
  for (const jinja::Dict& dict : dicts) list.emplace_back(&dict);

  std::vector<jinja::Variable> variables;
  for (const auto& [name, text] : parts_->special_tokens) {
    if (text) variables.push_back({name, Text{*text}});
  }
  for (const auto& [name, variable] : options.variables) {
    const absl::StatusOr<jinja::Value> value = ToValue(name, variable);
    if (!value.ok()) return WithContext(value.status(), "template variable " + InQuotes(name));
    variables.push_back({name, *value});
  }
  variables.insert(variables.end(),
                   {{"tools", jinja::None{}},
                    {"documents", jinja::None{}},
                    {"add_generation_prompt", options.add_generation_prompt},
                    {"messages", jinja::Sequence::Of(jinja::Sequence::kList, list)}});

  absl::StatusOr<std::string> prompt = parts_->body.Render(variables, LimitsFor(messages, options));
  RETURN_IF_ERROR(WithContext(prompt.status(), "chat template"));
  if (options.continue_final_message) {
    RETURN_IF_ERROR(CutAfterFinalMessage(messages.back().content, *prompt));
  }
  return prompt;
}

}  // namespace loraplex
