#ifndef LORAPLEX_SERVER_TEXT_CHAT_TEMPLATE_H_
#define LORAPLEX_SERVER_TEXT_CHAT_TEMPLATE_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "absl/status/statusor.h"

namespace loraplex {

// The files of a folder that decide its chat template and the special tokens that it sees.
inline constexpr const char* kChatTemplateFiles[] = {"chat_template.jinja", "tokenizer_config.json",
                                                     "special_tokens_map.json",
                                                     "chat_template.json"};

struct ChatMessage {
  std::string role;
  std::string content;
  std::optional<std::string> name;
};

// std::monostate is None.
using ChatVariable = std::variant<std::monostate, bool, int64_t, double, std::string>;

struct ChatOptions {
  // Ends the text with the start of an assistant's turn.
  bool add_generation_prompt = true;
  // Ends the text inside the last message. Excludes `add_generation_prompt`.
  bool continue_final_message = false;
  // More variables for the template, such as enable_thinking. One may replace a special token, but
  // not `messages`, `tools`, `documents` or an option above.
  std::map<std::string, ChatVariable> variables;
};

// Turns a conversation into a prompt, byte for byte as `apply_chat_template` of transformers does.
// Immutable and thread-safe.
class ChatTemplate {
 public:
  // The template of `folder`, or null if it has none. For an adapter, `base_folder` supplies the
  // special tokens that `folder` does not name. INVALID_ARGUMENT for a damaged file, or for a
  // construct outside the supported subset of Jinja, which it names with its line.
  static absl::StatusOr<std::shared_ptr<const ChatTemplate>> FromFolder(
      const std::filesystem::path& folder, const std::filesystem::path& base_folder = {});

  // The Jinja text in `path`, with the special tokens of `tokens_folder`. Never null: NOT_FOUND if
  // the file is missing, and otherwise as above.
  static absl::StatusOr<std::shared_ptr<const ChatTemplate>> FromFile(
      const std::filesystem::path& path, const std::filesystem::path& tokens_folder);

  // Returns this template with the special tokens that an adapter's `folder` names over its own.
  absl::StatusOr<std::shared_ptr<const ChatTemplate>> WithTokensOf(
      const std::filesystem::path& folder) const;

  ~ChatTemplate();

  // The prompt spells out its special tokens, so encode it without adding any. Time and memory are
  // bounded by a multiple of the conversation's size. Every error is INVALID_ARGUMENT: no messages,
  // text that is not UTF-8, a template that refuses the conversation or passes a bound. The message
  // is short and printable, but may quote the conversation, so it must not be logged.
  absl::StatusOr<std::string> Render(std::span<const ChatMessage> messages,
                                     const ChatOptions& options) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_CHAT_TEMPLATE_H_
