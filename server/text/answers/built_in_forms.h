#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_BUILT_IN_FORMS_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_BUILT_IN_FORMS_H_

#include <span>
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
  std::string_view field;
  CallSyntax syntax;
};

struct ReasoningForm {
  std::vector<std::string_view> signs;
  ReasoningSyntax syntax;
  // See AnswerFormat::reasoning_switch.
  std::string_view variable;
  // If the text after the reasoning has delimiters of its own, these are their regexes.
  std::string_view text_open;
  std::string_view text_close;
};

std::span<const CallForm> CallForms();
std::span<const ReasoningForm> ReasoningForms();

// Returns the form in which a model that has none of its own is made to write a required call.
const CallForm& CommonCallForm();

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_BUILT_IN_FORMS_H_
