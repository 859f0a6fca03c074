#include "server/http/tool_fields.h"

#include <optional>
#include <string>

namespace loraplex {
namespace {

using Json = OrderedJson;

// `tool` is {"type": "function", "function": {"name": ...}}.
void ReadToolName(JsonFields& fields, const Json& tool, v1::ChatSettings& chat) {
  const Json& name = Member(Member(tool, "function"), "name");
  if (Member(tool, "type") != "function" || !name.is_string()) {
    return fields.Refuse("tool_choice", "must be auto, none, required, or name a function");
  }
  chat.add_allowed_tools(name.get<std::string>());
}

void ReadToolChoice(JsonFields& fields, const Json& choice, v1::ChatSettings& chat) {
  const Json* mode = &choice;
  if (Member(choice, "type") == "allowed_tools") {
    const Json& allowed = Member(choice, "allowed_tools");
    mode = &Member(allowed, "mode");
    for (const Json& tool : Member(allowed, "tools")) ReadToolName(fields, tool, chat);
    if (chat.allowed_tools().empty()) fields.Refuse("tool_choice", "allows no tool");
  }
  if (*mode == "auto") return;
  chat.set_tool_choice(*mode == "none" ? v1::TOOL_CHOICE_NONE : v1::TOOL_CHOICE_REQUIRED);
  if (*mode == "none" || *mode == "required") return;
  ReadToolName(fields, choice, chat);
  chat.set_parallel_tool_calls(false);
}

void ReadCall(JsonFields& fields, v1::ToolCall& call) {
  // OpenAI's Python package adds this to the calls that it has parsed.
  static const Json* const harmless = new Json{{"parsed_arguments", true}};
  call.set_id(fields.Get<std::string>("id").value_or(""));
  if (fields.Get<std::string>("type").value_or("function") != "function") {
    fields.Refuse("type", "only function is supported");
  }
  if (fields.Take("function") == nullptr) fields.Refuse("function", "is required");
  fields.Within("function", *harmless, [&](JsonFields& function) {
    call.set_name(function.Get<std::string>("name").value_or(""));
    if (const Json* given = function.Take("arguments")) {
      call.set_arguments(given->is_string() ? given->get<std::string>() : DumpOrderedJson(*given));
    }
  });
}

}  // namespace

void ReadTools(JsonFields& fields, v1::ChatSettings& chat) {
  if (const Json* tools = fields.Take("tools")) {
    if (!tools->is_array()) return fields.Refuse("tools", "must be a list");
    for (const Json& tool : *tools) chat.add_tools(DumpOrderedJson(tool));
  }
  if (const auto parallel = fields.Get<bool>("parallel_tool_calls")) {
    chat.set_parallel_tool_calls(*parallel);
  }
  if (const Json* choice = fields.Take("tool_choice")) ReadToolChoice(fields, *choice, chat);
}

void ReadReasoningEffort(JsonFields& fields, v1::ChatSettings& chat) {
  const std::optional<std::string> effort = fields.Get<std::string>("reasoning_effort");
  if (!effort) return;
  auto& variables = *chat.mutable_variables();
  if (!variables.contains("reasoning_effort")) {
    variables["reasoning_effort"].set_string_value(*effort);
  }
  for (const char* name : kReasoningSwitches) {
    if (!variables.contains(name)) variables[name].set_bool_value(*effort != "none");
  }
}

void ReadToolHistory(JsonFields& fields, v1::ChatMessage& message) {
  // A client that has joined the chunks of a stream may have kept it.
  static const Json* const harmless = new Json{{"index", true}};
  fields.ForEach("tool_calls", *harmless,
                 [&](JsonFields& call) { ReadCall(call, *message.add_tool_calls()); });
  message.set_tool_call_id(fields.Get<std::string>("tool_call_id").value_or(""));
  for (const char* name : {"reasoning_content", "reasoning"}) {
    const std::string text = fields.Get<std::string>(name).value_or("");
    if (!text.empty()) message.set_reasoning(text);
  }
}

}  // namespace loraplex
