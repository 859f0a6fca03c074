#include "server/requests/support/tool_checks.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr int kMaxTools = 1024;
constexpr size_t kMaxNameBytes = 128;

// Such a name needs no escape in any model's syntax.
bool IsToolName(std::string_view name) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-.:/", c);
  };
  return !name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, is_plain);
}

absl::StatusOr<OrderedJson> ParseObject(std::string_view text, DuplicateKeys duplicates) {
  absl::StatusOr<OrderedJson> value = ParseOrderedJson(text, duplicates);
  if (value.ok() && !value->is_object()) return Invalid("must be a JSON object");
  return value;
}

absl::StatusOr<Tool> CheckTool(std::string_view text, const std::string& path) {
  absl::StatusOr<OrderedJson> definition = ParseObject(text, DuplicateKeys::kRefuse);
  RETURN_IF_ERROR(WithContext(definition.status(), path));
  Tool tool{.definition = *std::move(definition)};
  if (const OrderedJson& type = Member(tool.definition, "type"); type != "function") {
    return Invalid(path, ".type: only function is supported, not ",
                   InQuotes(type.is_string() ? type.get<std::string>() : DumpOrderedJson(type)));
  }
  const OrderedJson& function = Member(tool.definition, "function");
  if (const OrderedJson& name = Member(function, "name"); name.is_string()) {
    tool.name = name.get<std::string>();
  }
  if (!IsToolName(tool.name)) {
    return Invalid(path, ".function.name: must be 1 to ", kMaxNameBytes,
                   " letters, digits or characters of _-.:/");
  }
  if (!tool.parameters().is_null() && !tool.parameters().is_object()) {
    return Invalid(path, ".function.parameters: must be an object");
  }
  const OrderedJson& strict = Member(function, "strict");
  if (!strict.is_null() && !strict.is_boolean()) {
    return Invalid(path, ".function.strict: must be true or false");
  }
  tool.is_strict = strict == true;
  return tool;
}

}  // namespace

absl::StatusOr<std::vector<Tool>> CheckTools(const v1::ChatSettings& chat) {
  if (chat.tools_size() > kMaxTools) {
    return Invalid("chat.tools: ", chat.tools_size(), " tools are over the limit of ", kMaxTools);
  }
  std::vector<Tool> tools;
  absl::flat_hash_map<std::string, size_t> places;
  for (const std::string& text : chat.tools()) {
    const std::string path = absl::StrCat("chat.tools[", tools.size(), "]");
    ASSIGN_OR_RETURN(Tool tool, CheckTool(text, path));
    if (!places.emplace(tool.name, tools.size()).second) {
      return Invalid(path, ".function.name: two tools are called ", InQuotes(tool.name));
    }
    tool.is_allowed = chat.allowed_tools().empty();
    tools.push_back(std::move(tool));
  }
  for (const std::string& name : chat.allowed_tools()) {
    const auto place = places.find(name);
    if (place == places.end()) {
      return Invalid("chat.allowed_tools: no tool is called ", InQuotes(name));
    }
    tools[place->second].is_allowed = true;
  }
  if (!v1::ToolChoice_IsValid(chat.tool_choice())) {
    return Invalid("chat.tool_choice: has the unknown value ", chat.tool_choice());
  }
  if (chat.tool_choice() == v1::TOOL_CHOICE_REQUIRED && tools.empty()) {
    return Invalid("chat.tool_choice: a call cannot be required without tools");
  }
  return tools;
}

absl::StatusOr<OrderedJson> CheckToolCalls(const v1::Prompt& prompt, int index) {
  OrderedJson calls;
  for (const v1::ToolCall& call : prompt.messages(index).tool_calls()) {
    const std::string path = absl::StrCat("messages[", index, "].tool_calls[", calls.size(), "]");
    if (call.name().empty()) return Invalid(path, ": has no name");
    absl::StatusOr<OrderedJson> arguments =
        ParseObject(call.arguments().empty() ? "{}" : call.arguments(), DuplicateKeys::kLastWins);
    RETURN_IF_ERROR(WithContext(arguments.status(), path + ": its arguments"));
    OrderedJson& entry = calls.emplace_back();
    if (!call.id().empty()) entry["id"] = call.id();
    entry["type"] = "function";
    entry["function"] = {{"name", call.name()}, {"arguments", *std::move(arguments)}};
  }
  return calls;
}

}  // namespace loraplex
