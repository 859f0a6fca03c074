#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_GRAMMAR_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_GRAMMAR_H_

#include <span>
#include <string>

#include "common/ordered_json.h"
#include "server/text/answers/answer_format.h"

// These functions build the formats of structural tags (see server/text/grammar/structural_tag.h)
// that make a model write calls and reasoning in its own syntax.

namespace loraplex {

struct CallableTool {
  std::string name;
  // The JSON Schema of the object of arguments.
  OrderedJson schema;
};

// Returns the format of one call to one of `tools`, or of one or more if `parallel` is set and the
// syntax allows that.
OrderedJson CallsFormat(const CallSyntax& syntax, std::span<const CallableTool> tools,
                        bool parallel);

// Returns the format of an answer whose text has the format `text`.
OrderedJson TextFormat(const TextSyntax& headers, OrderedJson text);

// Returns the format of any text that holds no call.
OrderedJson CallFreeFormat(const TextSyntax& headers, const CallSyntax& syntax);

// Returns the format of such a text, which `calls` may follow.
OrderedJson TextThenCallsFormat(const TextSyntax& headers, const CallSyntax& syntax,
                                OrderedJson calls);

OrderedJson EitherFormat(OrderedJson first, OrderedJson second);

// Returns the format of free reasoning, followed by `answer`. Unless the prompt has already opened
// the reasoning, the model may leave it out.
OrderedJson AfterReasoningFormat(const ReasoningSyntax& syntax, bool is_open, OrderedJson answer);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_GRAMMAR_H_
