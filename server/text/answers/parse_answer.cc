// For tests/parity/test_answer_parser.py: each line of JSON on standard input gets one back.
//   {"response_template": ..., "chat_template": ..., "end_token": ...} chooses a format, and gets
//       its "template" and whether it has a "call_syntax"
//   {"prompt": ..., "pieces": [...], "tools": {NAME: SCHEMA}, "was_cut": ...} parses an answer, in
//       which a piece in a list is a special token, and gets its "text", "reasoning" and "calls"
// A failure gets "error".

#include <iostream>
#include <memory>
#include <string>

#include "common/ordered_json.h"
#include "common/status_macros.h"
#include "server/text/answers/answer_format.h"
#include "server/text/answers/answer_parser.h"
#include "server/text/answers/argument_types.h"

namespace loraplex {
namespace {

absl::StatusOr<OrderedJson> Reply(const std::string& line,
                                  std::shared_ptr<const AnswerFormat>& format) {
  ASSIGN_OR_RETURN(const OrderedJson request, ParseOrderedJson(line));
  const auto text = [&](const char* name) { return request.value(name, ""); };
  if (!request.contains("pieces")) {
    ASSIGN_OR_RETURN(format, ChooseAnswerFormat(text("response_template"), text("chat_template"),
                                                text("end_token")));
    return OrderedJson{{"template", format->description},
                       {"call_syntax", format->call_syntax.has_value()}};
  }
  if (!format) return Invalid("no format is chosen");
  ParserSettings settings{format->response_template,
                          std::string(AnswerPrefix(*format, text("prompt"), text("continued")))};
  for (const auto& [name, schema] : Member(request, "tools").items()) {
    settings.argument_types[name] = std::make_shared<ArgumentTypes>(schema);
  }
  AnswerParser parser(settings);
  AnswerParts answer;
  for (const OrderedJson& piece : Member(request, "pieces")) {
    if (piece.is_array()) {
      parser.PushSpecial(piece[0].get<std::string>(), answer);
    } else {
      parser.Push(piece.get<std::string>(), answer);
    }
  }
  const size_t streamed = answer.text.size() + answer.reasoning.size();
  parser.Finish(Member(request, "was_cut") == true, answer);
  OrderedJson calls = OrderedJson::array();
  for (const ToolCall& call : answer.calls) {
    calls.push_back(OrderedJson::array({call.name, call.arguments}));
  }
  return OrderedJson{{"text", answer.text},
                     {"reasoning", answer.reasoning},
                     {"calls", calls},
                     {"bytes_before_end", streamed}};
}

}  // namespace
}  // namespace loraplex

int main() {
  using loraplex::OrderedJson;
  std::ios::sync_with_stdio(false);
  std::shared_ptr<const loraplex::AnswerFormat> format;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<OrderedJson> reply = loraplex::Reply(line, format);
    std::cout << (reply.ok() ? *reply : OrderedJson{{"error", reply.status().message()}}) << '\n'
              << std::flush;
  }
}
