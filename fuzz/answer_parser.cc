// The input is a chat template, a null byte and an answer. In place of the chat template may stand
// a response template, which begins with `{"`.

#include "server/text/answers/answer_parser.h"

#include <algorithm>
#include <optional>
#include <string>

#include "common/ordered_json.h"
#include "fuzz/target.h"
#include "server/text/answers/answer_format.h"
#include "server/text/answers/argument_types.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

AnswerParts Parse(const ParserSettings& settings, std::string_view text, size_t piece_characters) {
  AnswerParser parser(settings);
  AnswerParts answer;
  while (!text.empty()) {
    size_t size = 0;
    for (size_t n = 0; n < piece_characters && size < text.size(); ++n) {
      size += FirstCharacter(text.substr(size)).size;
    }
    parser.Push(text.substr(0, size), answer);
    text.remove_prefix(size);
  }
  parser.Finish(/*was_cut=*/false, answer);
  Require(IsUtf8(answer.text) && IsUtf8(answer.reasoning));
  for (const ToolCall& call : answer.calls) {
    Require(!call.name.empty() && call.arguments.starts_with('{') && IsUtf8(call.arguments));
  }
  return answer;
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::string_view source = input.substr(0, input.find('\0'));
  const std::string_view text = input.substr(std::min(source.size() + 1, input.size()));
  const bool is_own = source.starts_with("{\"");
  const auto format = ChooseAnswerFormat(is_own ? source : "", is_own ? "" : source, "</s>");
  if (!Accepted(format.status()) || !IsUtf8(text)) return;
  const auto types = std::make_shared<ArgumentTypes>(OrderedJson::parse(R"({"properties": {
    "n": {"type": ["number", "boolean", "null"]}, "o": {"type": ["object", "array", "integer"]}}})"));
  const CallSyntax syntax = (*format)->call_syntax.value_or(CallSyntax());
  for (const bool has_grammar : {false, true}) {
    const ParserSettings settings{
        .response_template = (*format)->response_template,
        .quotes = has_grammar ? std::optional(syntax.style.quotes) : std::nullopt,
        .text_is_last = has_grammar && !(*format)->text_syntax.open.empty(),
        .argument_types = {{"f", types}}};
    const AnswerParts whole = Parse(settings, text, text.size());
    for (const size_t characters : {1, 5}) {
      const AnswerParts cut = Parse(settings, text, characters);
      // A regex that the fuzzer made may run out of steps, and at a place that depends on the cuts.
      Require(is_own || cut == whole);
    }
  }
}

}  // namespace loraplex
