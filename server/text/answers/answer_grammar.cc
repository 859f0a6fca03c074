#include "server/text/answers/answer_grammar.h"

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace loraplex {
namespace {

using Json = OrderedJson;

// Empty text is null, which Optional() passes on and Sequence() leaves out.
Json Text(const std::string& text) {
  return text.empty() ? Json() : Json{{"type", "const_string"}, {"value", text}};
}

Json AnyTextWithout(const std::vector<std::string>& excluded) {
  return {{"type", "any_text"}, {"excludes", excluded}};
}

Json Optional(Json format) {
  return format.is_null() ? Json() : Json{{"type", "optional"}, {"content", std::move(format)}};
}

Json Sequence(std::initializer_list<Json> formats) {
  Json elements = Json::array();
  for (const Json& format : formats) {
    if (!format.is_null()) elements.push_back(format);
  }
  return {{"type", "sequence"}, {"elements", std::move(elements)}};
}

}  // namespace

Json CallsFormat(const CallSyntax& syntax, std::span<const CallableTool> tools, bool parallel) {
  Json tags = Json::array();
  for (const CallableTool& tool : tools) {
    Json arguments = {
        {"type", "json_schema"}, {"json_schema", tool.schema}, {"style", syntax.style.name}};
    tags.push_back({{"type", "tag"},
                    {"begin", absl::StrCat(syntax.before_name, tool.name, syntax.after_name)},
                    {"content", std::move(arguments)},
                    {"end", syntax.after_arguments}});
  }
  const Json calls = {{"type", "tags_with_separator"},
                      {"tags", std::move(tags)},
                      {"separator", syntax.separator.value_or("")},
                      {"at_least_one", true},
                      {"stop_after_first", !parallel || !syntax.separator}};
  return Sequence({Text(syntax.before_calls), calls, Text(syntax.after_calls)});
}

Json TextFormat(const TextSyntax& headers, Json text) {
  return headers.open.empty() ? std::move(text) : Sequence({Text(headers.open), std::move(text)});
}

Json CallFreeFormat(const TextSyntax& headers, const CallSyntax& syntax) {
  return TextFormat(headers, AnyTextWithout(syntax.marks));
}

Json TextThenCallsFormat(const TextSyntax& headers, const CallSyntax& syntax, Json calls) {
  Json text = CallFreeFormat(headers, syntax);
  if (headers.open.empty()) return Sequence({std::move(text), Optional(std::move(calls))});
  Json preamble = Sequence(
      {Text(headers.open_preamble), AnyTextWithout(syntax.marks), Text(headers.close_preamble)});
  return EitherFormat(std::move(text), Sequence({Optional(std::move(preamble)), std::move(calls)}));
}

Json EitherFormat(Json first, Json second) {
  return {{"type", "or"}, {"elements", Json::array({std::move(first), std::move(second)})}};
}

Json AfterReasoningFormat(const ReasoningSyntax& syntax, bool is_open, Json answer) {
  std::vector<std::string> ends = syntax.marks;
  if (std::ranges::count(ends, syntax.close) == 0) ends.push_back(syntax.close);
  Json reasoning = Sequence({AnyTextWithout(ends), Text(syntax.close + syntax.after_close),
                             Optional(Text(syntax.space_after))});
  if (!is_open) {
    reasoning =
        Optional(Sequence({Optional(Text(syntax.space_before)), Text(syntax.open), reasoning}));
  }
  return Sequence({std::move(reasoning), std::move(answer)});
}

}  // namespace loraplex
