#include "server/chat_prompt.h"

#include <vector>

#include "common/status_macros.h"
#include "engine/adapter_names.h"

namespace loraplex {
namespace {

absl::StatusOr<const ChatTemplate*> TemplateOf(const AdapterMix& mix, const FoundTemplate& base) {
  const AdapterText* chosen = nullptr;
  for (const auto& [version, weight] : mix) {
    const AdapterText& own = AdapterTokenizers::Of(*version);
    if (!own.chat_template.ok()) {
      return Invalid("the chat template of ", DescribeAdapter(version->id),
                     " cannot be used: ", own.chat_template.status().message());
    }
    if (!*own.chat_template) continue;
    if (chosen != nullptr && chosen->template_digest != own.template_digest) {
      return Invalid(DescribeAdapter(version->id),
                     " has another chat template than another adapter of the mix");
    }
    chosen = &own;
  }
  if (chosen != nullptr) return chosen->chat_template->get();
  if (!base.ok()) {
    return Invalid("the model's chat template cannot be used: ", base.status().message());
  }
  if (!*base) {
    return Invalid("the model has no chat template; send text, or serve it with --chat_template");
  }
  return base->get();
}

ChatVariable VariableOf(const v1::TemplateValue& value) {
  if (value.has_bool_value()) return value.bool_value();
  if (value.has_int_value()) return value.int_value();
  if (value.has_double_value()) return value.double_value();
  if (value.has_string_value()) return value.string_value();
  return std::monostate();
}

}  // namespace

absl::StatusOr<std::string> RenderChat(const v1::Prompt& prompt, const AdapterMix& mix,
                                       const FoundTemplate& base) {
  ASSIGN_OR_RETURN(const ChatTemplate* const chat_template, TemplateOf(mix, base));
  std::vector<ChatMessage> messages;
  messages.reserve(prompt.messages_size());
  for (const v1::ChatMessage& message : prompt.messages()) {
    messages.push_back({message.role(), message.content()});
    if (message.has_name()) messages.back().name = message.name();
  }
  const v1::ChatSettings& chat = prompt.chat();
  ChatOptions options{
      .add_generation_prompt = chat.has_add_generation_prompt() ? chat.add_generation_prompt()
                                                                : !chat.continue_final_message(),
      .continue_final_message = chat.continue_final_message(),
  };
  for (const auto& [name, value] : chat.variables()) options.variables[name] = VariableOf(value);
  return chat_template->Render(messages, options);
}

}  // namespace loraplex
