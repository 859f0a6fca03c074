#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_BUILT_IN_FORMS_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_BUILT_IN_FORMS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/text/answers/answer_format.h"

// The ways of writing calls and reasoning that are known without a response template. A chat
// template has a form if its text, without backslashes, holds all of the form's `signs`. The first
// such form counts.

namespace loraplex {

struct CallForm {
  std::vector<std::string_view> signs;
  // The JSON of the field `tool_calls` of a response template.
  std::string field;
  CallSyntax syntax;
  // See AnswerFormat::end_tokens.
  std::vector<std::string_view> end_tokens;
};

struct ReasoningForm {
  std::vector<std::string_view> signs;
  ReasoningSyntax syntax;
  // See AnswerFormat::reasoning_switch.
  std::string_view variable;
  // If these regexes are given, they delimit the reasoning in place of the syntax's markers.
  std::string open_pattern;
  std::string close_pattern;
  // The regex of the delimiters that stand in the text, if there are any.
  std::string text_close_pattern;
  TextSyntax text_syntax;
};

std::span<const CallForm> CallForms();
std::span<const ReasoningForm> ReasoningForms();

// Returns the form in which a model that has none of its own is made to write a required call.
const CallForm& CommonCallForm();

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_BUILT_IN_FORMS_H_
