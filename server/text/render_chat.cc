// For tests/parity/test_chat_template.py: answers each line of JSON on standard input with one
// line.
//   {"folder": ..., "base_folder": ...} or {"file": ..., "folder": ...} loads a template
//   {"messages": [...], "variables": {...}, "add_generation_prompt": ..., ...} renders it, and
//       with "fit" does so as the server does
// The answer has "error", or else "text" for a rendering and "found" for a load.

#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "common/ordered_json.h"
#include "common/status_macros.h"
#include "server/text/chat_template.h"
#include "server/text/fitted_chat.h"

namespace loraplex {
namespace {

using json = OrderedJson;

ChatVariable ToVariable(const json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  return {};
}

absl::StatusOr<json> Answer(const std::string& line, std::shared_ptr<const ChatTemplate>& loaded) {
  ASSIGN_OR_RETURN(const json request, ParseOrderedJson(line));
  if (request.contains("folder")) {
    const std::string folder = request["folder"];
    loaded = nullptr;
    ASSIGN_OR_RETURN(loaded,
                     request.contains("file")
                         ? ChatTemplate::FromFile(request.value("file", ""), folder)
                         : ChatTemplate::FromFolder(folder, request.value("base_folder", "")));
    return json{{"found", loaded != nullptr}};
  }
  if (!loaded) return Invalid("no template is loaded");
  std::vector<ChatMessage> messages;
  for (const json& message : request.at("messages")) {
    const json& content = message.at("content");
    messages.push_back({message.at("role"), content.is_string() ? content : ""});
    if (content.is_array()) {
      for (const json& part : content) messages.back().parts.push_back(part.at("text"));
    }
    if (message.contains("name")) messages.back().name = message.value("name", "");
    messages.back().reasoning = message.value("reasoning_content", "");
    messages.back().tool_call_id = message.value("tool_call_id", "");
    if (message.contains("tool_calls")) messages.back().tool_calls = &message["tool_calls"];
  }
  ChatOptions options{request.at("add_generation_prompt"), request.at("continue_final_message")};
  for (const auto& [name, value] : request.at("variables").items()) {
    if (name == "tools" && value.is_array()) {
      options.tools = &value;
    } else {
      options.variables[name] = ToVariable(value);
    }
  }
  ASSIGN_OR_RETURN(const std::string text, request.value("fit", false)
                                               ? RenderFitted(*loaded, messages, options)
                                               : loaded->Render(messages, options));
  return json{{"text", text}};
}

}  // namespace
}  // namespace loraplex

int main() {
  std::ios::sync_with_stdio(false);
  std::shared_ptr<const loraplex::ChatTemplate> loaded;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<loraplex::json> answer = loraplex::Answer(line, loaded);
    std::cout << (answer.ok() ? *answer : loraplex::json{{"error", answer.status().message()}})
              << '\n'
              << std::flush;
  }
}
