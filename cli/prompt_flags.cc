#include "cli/prompt_flags.h"

#include <algorithm>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "cli/terminal.h"
#include "common/status_macros.h"
#include "loadtest/connection.h"

ABSL_FLAG(bool, chat, false, "Sends TEXT as a user's message, through the chat template.");
ABSL_FLAG(std::string, system, "", "A system message to go before it. Implies --chat.");
ABSL_FLAG(std::vector<std::string>, token_ids, {},
          "The prompt as ids, separated by commas, in place of TEXT. Generated answers are then "
          "ids too.");

namespace loraplex {
namespace {

// Turns the prompt's text into a conversation, if a flag says so.
absl::Status ReadChat(v1::Prompt& prompt) {
  const std::string system = absl::GetFlag(FLAGS_system);
  if (!absl::GetFlag(FLAGS_chat) && system.empty()) return absl::OkStatus();
  if (!prompt.token_ids().empty()) return Invalid("--chat and --system go with TEXT");
  RETURN_IF_ERROR(CheckUtf8(system, "--system"));
  const auto add = [&prompt](std::string_view role, std::string_view content) {
    v1::ChatMessage& message = *prompt.add_messages();
    message.set_role(role);
    message.set_content(content);
  };
  if (!system.empty()) add("system", system);
  add("user", prompt.text());
  prompt.clear_text();
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadIds(const absl::Flag<std::vector<std::string>>& flag,
                     google::protobuf::RepeatedField<int32_t>& ids) {
  for (const std::string& text : absl::GetFlag(flag)) {
    if (!absl::SimpleAtoi(text, ids.Add())) {
      return Invalid("--", absl::GetFlagReflectionHandle(flag).Name(), ": ", Quoted(text),
                     " is not a token id");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::Prompt>> PromptsFromFlags(std::span<const std::string_view> texts) {
  std::vector<v1::Prompt> prompts(std::max<size_t>(texts.size(), 1));
  RETURN_IF_ERROR(ReadIds(FLAGS_token_ids, *prompts.front().mutable_token_ids()));
  if (texts.empty() == prompts.front().token_ids().empty()) {
    return Invalid("give the prompt either as TEXT or as --token_ids");
  }
  for (size_t i = 0; i < texts.size(); ++i) {
    RETURN_IF_ERROR(CheckUtf8(texts[i], "the prompt"));
    prompts[i].set_text(texts[i]);
  }
  for (v1::Prompt& prompt : prompts) RETURN_IF_ERROR(ReadChat(prompt));
  return prompts;
}

}  // namespace loraplex
