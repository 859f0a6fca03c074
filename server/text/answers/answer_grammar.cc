#include "server/text/answers/answer_grammar.h"

#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace loraplex {
namespace {

using Json = OrderedJson;

// Empty text is null, which Sequence() leaves out.
Json Text(const std::string& text) {
  return text.empty() ? Json() : Json{{"type", "const_string"}, {"value", text}};
}

Json AnyTextWithout(const std::vector<std::string>& excluded) {
  return {{"type", "any_text"}, {"excludes", excluded}};
}

Json Optional(Json format) { return {{"type", "optional"}, {"content", std::move(format)}}; }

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
    Json arguments = {{"type", "json_schema"}, {"json_schema", tool.schema}};
    if (syntax.is_xml) arguments["style"] = "qwen_xml";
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

Json CallFreeFormat(const CallSyntax& syntax) { return AnyTextWithout(syntax.marks); }

Json TextThenCallsFormat(const CallSyntax& syntax, Json calls) {
  return Sequence({CallFreeFormat(syntax), Optional(std::move(calls))});
}

Json EitherFormat(Json first, Json second) {
  return {{"type", "or"}, {"elements", Json::array({std::move(first), std::move(second)})}};
}

Json AfterReasoningFormat(const ReasoningSyntax& syntax, bool is_open, Json answer) {
  Json reasoning = Sequence({is_open ? Json() : Text(syntax.open), AnyTextWithout({syntax.close}),
                             Text(syntax.close), Optional(Text(syntax.space_after))});
  return Sequence({is_open ? reasoning : Optional(reasoning), std::move(answer)});
}

}  // namespace loraplex
