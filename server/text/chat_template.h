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
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace loraplex {

// These files of a folder decide its chat template and the special tokens that the template sees.
inline constexpr const char* kChatTemplateFiles[] = {
    "chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json", "chat_template.json",
    "additional_chat_templates/tool_use.jinja"};

struct ChatMessage {
  std::string role;
  std::string content;
  std::optional<std::string> name;
  // If there are any, these texts take the place of `content`. A template that can print them all
  // gets them as a list of {"type": "text", "text": ...}. Any other gets them joined by newlines.
  std::vector<std::string> parts;
  // The template gets each of these three only if it is not empty or null.
  std::string reasoning;
  std::string tool_call_id;
  const nlohmann::ordered_json* tool_calls = nullptr;
  // If this is set, the template gets an empty content as None.
  bool has_null_content = false;
};

// The value of a template variable. std::monostate stands for Python's None.
using ChatVariable = std::variant<std::monostate, bool, int64_t, double, std::string>;

struct ChatOptions {
  // If set, the prompt ends with the start of an assistant's turn.
  bool add_generation_prompt = true;
  // If set, the prompt ends inside the last message, and `add_generation_prompt` must be false.
  bool continue_final_message = false;
  // More variables for the template, such as enable_thinking. One may replace a special token, but
  // not `messages`, `tools`, `documents` or an option above.
  std::map<std::string, ChatVariable> variables;
  // The list of tools, or null if there are none.
  const nlohmann::ordered_json* tools = nullptr;
};

// A ChatTemplate turns a conversation into a prompt, byte for byte as `apply_chat_template` of
// transformers does. It never changes once it is loaded, so threads may share it.
class ChatTemplate {
 public:
  // Loads the template of `folder`, and returns null if it has none. For an adapter, `base_folder`
  // supplies the special tokens that `folder` does not name. Returns INVALID_ARGUMENT for a damaged
  // file, or for a construct outside the supported subset of Jinja, which the error names with its
  // line.
  static absl::StatusOr<std::shared_ptr<const ChatTemplate>> FromFolder(
      const std::filesystem::path& folder, const std::filesystem::path& base_folder = {});

  // Loads the Jinja text in `path`, with the special tokens of `tokens_folder`. The result is never
  // null. A missing file is NOT_FOUND, and the other errors are those of FromFolder().
  static absl::StatusOr<std::shared_ptr<const ChatTemplate>> FromFile(
      const std::filesystem::path& path, const std::filesystem::path& tokens_folder);

  // Returns a copy of this template in which the special tokens that an adapter's `folder` names
  // replace those of the same name.
  absl::StatusOr<std::shared_ptr<const ChatTemplate>> WithTokensOf(
      const std::filesystem::path& folder) const;

  ~ChatTemplate();

  // Returns the prompt for `messages`.
  //
  // The prompt spells out its special tokens, so encode it without adding any. Time and memory are
  // bounded by a multiple of the conversation's size. Every error is INVALID_ARGUMENT: no messages,
  // text that is not UTF-8, a template that refuses the conversation or passes a bound. The message
  // is short and printable, but may quote the conversation, so it must not be logged.
  absl::StatusOr<std::string> Render(std::span<const ChatMessage> messages,
                                     const ChatOptions& options) const;

  // Returns the Jinja text, followed by that of the template for tools if there is one.
  const std::string& source() const;

  // Returns the spelling of the special token `eos_token`, or an empty string if none is named.
  std::string end_token() const;

 private:
  struct Loaded;

  explicit ChatTemplate(std::unique_ptr<const Loaded> loaded);

  std::unique_ptr<const Loaded> loaded_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_CHAT_TEMPLATE_H_
