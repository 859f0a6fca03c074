#include "server/requests/support/chat_prompt.h"

#include <algorithm>
#include <vector>

#include "common/status_macros.h"
#include "engine/adapters/adapter_names.h"
#include "server/requests/support/tool_checks.h"
#include "server/text/fitted_chat.h"

namespace loraplex {
namespace {

// Never none.
absl::StatusOr<std::vector<const ChatTemplate*>> TemplatesOf(const AdapterMix& mix,
                                                             const FoundTemplate& base) {
  std::vector<const ChatTemplate*> templates;
  for (const auto& [version, weight] : mix) {
    const FoundTemplate& own = AdapterTexts::Of(*version).chat_template;
    if (!own.ok()) {
      return Invalid("the chat template of ", DescribeAdapter(version->id),
                     " cannot be used: ", own.status().message());
    }
    if (*own && std::ranges::count(templates, own->get()) == 0) templates.push_back(own->get());
  }
  if (!templates.empty()) return templates;
  if (!base.ok()) {
    return Invalid("the model's chat template cannot be used: ", base.status().message());
  }
  if (!*base) {
    return Invalid("the model has no chat template; send text, or serve it with --chat_template");
  }
  templates.push_back(base->get());
  return templates;
}

ChatVariable VariableOf(const v1::TemplateValue& value) {
  if (value.has_bool_value()) return value.bool_value();
  if (value.has_int_value()) return value.int_value();
  if (value.has_double_value()) return value.double_value();
  if (value.has_string_value()) return value.string_value();
  return std::monostate();
}

// `tools` and the entry of `calls` for each message are lists, or null.
absl::StatusOr<std::string> Render(const v1::Prompt& prompt, const OrderedJson& tools,
                                   const std::vector<OrderedJson>& calls, const AdapterMix& mix,
                                   const FoundTemplate& base) {
  ASSIGN_OR_RETURN(const std::vector<const ChatTemplate*> templates, TemplatesOf(mix, base));
  std::vector<ChatMessage> messages;
  messages.reserve(prompt.messages_size());
  for (const v1::ChatMessage& message : prompt.messages()) {
    const OrderedJson& own_calls = calls[messages.size()];
    messages.push_back({.role = message.role(),
                        .content = message.content(),
                        .reasoning = message.reasoning(),
                        .tool_call_id = message.tool_call_id(),
                        .tool_calls = own_calls.is_null() ? nullptr : &own_calls});
    if (message.has_name()) messages.back().name = message.name();
    for (const v1::ContentPart& part : message.parts())
      messages.back().parts.push_back(part.text());
  }
  const v1::ChatSettings& chat = prompt.chat();
  ChatOptions options{
      .add_generation_prompt = chat.has_add_generation_prompt() ? chat.add_generation_prompt()
                                                                : !chat.continue_final_message(),
      .continue_final_message = chat.continue_final_message(),
      .tools = tools.is_null() ? nullptr : &tools,
  };
  for (const auto& [name, value] : chat.variables()) options.variables[name] = VariableOf(value);
  ASSIGN_OR_RETURN(std::string text, RenderFitted(*templates.front(), messages, options));
  for (size_t i = 1; i < templates.size(); ++i) {
    ASSIGN_OR_RETURN(const std::string other, RenderFitted(*templates[i], messages, options));
    if (other != text)
      return Invalid("the chat templates of the mix's adapters give different texts");
  }
  return text;
}

}  // namespace

absl::StatusOr<std::string> RenderChat(const v1::Prompt& prompt, const AdapterMix& mix,
                                       const FoundTemplate& base) {
  ASSIGN_OR_RETURN(std::vector<Tool> checked, CheckTools(prompt.chat()));
  OrderedJson tools;
  for (Tool& tool : checked) tools.push_back(std::move(tool.definition));
  std::vector<OrderedJson> calls(prompt.messages_size());
  for (int i = 0; i < prompt.messages_size(); ++i) {
    ASSIGN_OR_RETURN(calls[i], CheckToolCalls(prompt, i));
  }
  absl::StatusOr<std::string> text = Render(prompt, tools, calls, mix, base);
  RETURN_IF_ERROR(WithContext(text.status(), "messages"));
  return text;
}

}  // namespace loraplex
