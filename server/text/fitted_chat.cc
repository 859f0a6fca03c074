#include "server/text/fitted_chat.h"

#include <algorithm>
#include <deque>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/ordered_json.h"

namespace loraplex {
namespace {

struct Changes {
  // A tool that lacks one of these gets an empty one.
  std::vector<std::string_view> added_members;
  bool arguments_as_text = false;
  bool null_content = false;
  bool text_into_reasoning = false;

  bool operator==(const Changes&) const = default;
};

bool HasCalls(const ChatMessage& message) { return message.tool_calls != nullptr; }

bool HasEveryPart(const ChatMessage& message) {
  return HasCalls(message) && !message.reasoning.empty() &&
         (!message.content.empty() || !message.parts.empty());
}

bool Lacks(const OrderedJson& tool, std::string_view member) {
  const OrderedJson& function = Member(tool, "function");
  return function.is_object() && Member(function, member).is_null();
}

absl::StatusOr<std::string> RenderWith(const Changes& changes, const ChatTemplate& chat,
                                       std::span<const ChatMessage> given, ChatOptions options) {
  if (changes == Changes()) return chat.Render(given, options);
  OrderedJson tools;
  if (!changes.added_members.empty() && options.tools) {
    tools = *std::exchange(options.tools, &tools);
    for (OrderedJson& tool : tools) {
      for (const std::string_view member : changes.added_members) {
        if (!Lacks(tool, member)) continue;
        tool["function"][member] =
            member == "description"
                ? OrderedJson("")
                : OrderedJson{{"type", "object"}, {"properties", OrderedJson::object()}};
      }
    }
  }
  std::vector<ChatMessage> messages(given.begin(), given.end());
  std::deque<OrderedJson> calls;
  for (ChatMessage& message : messages) {
    if (!HasCalls(message)) continue;
    message.has_null_content = changes.null_content;
    if (changes.text_into_reasoning && HasEveryPart(message)) {
      absl::StrAppend(&message.reasoning, "\n", std::exchange(message.content, {}),
                      absl::StrJoin(std::exchange(message.parts, {}), "\n"));
    }
    if (!changes.arguments_as_text) continue;
    for (OrderedJson& call : calls.emplace_back(*message.tool_calls)) {
      OrderedJson& arguments = call["function"]["arguments"];
      arguments = DumpOrderedJson(arguments);
    }
    message.tool_calls = &calls.back();
  }
  return chat.Render(messages, options);
}

// A short conversation, in which the assistant has made a call and got its result.
struct Trial {
  std::string_view lacked_member;
  bool has_every_part = false;
};

bool PrintsTheCall(const Trial& trial, const Changes& changes, const ChatTemplate& chat,
                   const ChatOptions& options) {
  constexpr char kName[] = "TRIED_CALL";
  constexpr char kId[] = "call00001";
  static const OrderedJson* const calls = new OrderedJson(
      OrderedJson::array({{{"id", kId},
                           {"type", "function"},
                           {"function", {{"name", kName}, {"arguments", {{"k", "v"}}}}}}}));
  const OrderedJson parameter = {{"type", "string"}, {"description", "K"}};
  OrderedJson function = {{"name", "f"},
                          {"description", "F"},
                          {"parameters", {{"type", "object"}, {"properties", {{"k", parameter}}}}}};
  function.erase(std::string(trial.lacked_member));
  const OrderedJson tools = OrderedJson::array({{{"type", "function"}, {"function", function}}});
  const std::string said = trial.has_every_part ? "So" : "";
  const ChatMessage messages[] = {
      {.role = "user", .content = "?"},
      {.role = "assistant", .content = said, .reasoning = said, .tool_calls = calls},
      {.role = "tool", .content = "1", .tool_call_id = kId}};
  const absl::StatusOr<std::string> prompt =
      RenderWith(changes, chat, messages,
                 {.variables = options.variables, .tools = options.tools ? &tools : nullptr});
  return prompt.ok() && absl::StrContains(*prompt, kName);
}

}  // namespace

absl::StatusOr<std::string> RenderFitted(const ChatTemplate& chat,
                                         std::span<const ChatMessage> messages,
                                         const ChatOptions& options) {
  Changes changes;
  // Takes the first of `others` with which the trial passes, unless it passes as it is.
  const auto mend = [&](const Trial& trial, std::initializer_list<Changes> others) {
    const auto passes = [&](const Changes& tried) {
      return PrintsTheCall(trial, tried, chat, options);
    };
    if (passes(changes)) return;
    if (const Changes* found = std::ranges::find_if(others, passes); found != others.end())
      changes = *found;
  };
  if (std::ranges::any_of(messages, HasCalls)) {
    mend({}, {{.arguments_as_text = true},
              {.null_content = true},
              {.arguments_as_text = true, .null_content = true}});
  }
  if (std::ranges::any_of(messages, HasEveryPart)) {
    Changes joined = changes;
    joined.text_into_reasoning = true;
    mend({.has_every_part = true}, {joined});
  }
  for (const std::string_view member : {"description", "parameters"}) {
    const auto lacks = [&](const OrderedJson& tool) { return Lacks(tool, member); };
    if (!options.tools || std::none_of(options.tools->begin(), options.tools->end(), lacks))
      continue;
    Changes filled = changes;
    filled.added_members.push_back(member);
    mend({.lacked_member = member}, {filled});
  }
  return RenderWith(changes, chat, messages, options);
}

}  // namespace loraplex
