#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_FORMAT_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_FORMAT_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/answers/answer_parser.h"

namespace loraplex {

// A way to write the arguments of a call. The defaults describe JSON.
struct ArgumentStyle {
  // This is xgrammar's name for the style.
  std::string_view name = "json";
  Quotes quotes = {"\"", "\"", /*has_escapes=*/true};
  // Whether a value is bare text, whose type only the tool's schema tells.
  bool has_bare_values = false;
  // The arguments {"k": "v"} in this style.
  std::string_view example = R"({"k": "v"})";
};

// The exact text of a model's calls, from which a grammar is made. One call is `before_name`, the
// tool's name, `after_name`, the arguments and `after_arguments`.
struct CallSyntax {
  std::string before_calls;
  std::string before_name;
  std::string after_name;
  std::string after_arguments;
  // Without a separator, an answer has one call at most.
  std::optional<std::string> separator;
  std::string after_calls;
  ArgumentStyle style;
  // Text that holds none of these is never parsed as a call.
  std::vector<std::string> marks;
};

struct ReasoningSyntax {
  std::string open;
  std::string close;
  // The white space that may follow it under a grammar, and that may come before it.
  std::string space_after = "\n\n";
  std::string space_before;
  // The text that must follow `close` under a grammar.
  std::string after_close;
  // Besides `close`, each of these would end the reasoning.
  std::vector<std::string> marks;
  // If this is set, the markers count only at the start of an answer.
  bool comes_first = true;
};

// The headers of a model that gives its text one, as Harmony does. For any other they are empty.
struct TextSyntax {
  // This starts the text that ends an answer.
  std::string open;
  // These stand around a text that calls follow.
  std::string open_preamble;
  std::string close_preamble;
};

// An AnswerFormat says how a model writes reasoning and tool calls.
struct AnswerFormat {
  // The response template, and the JSON that it was read from.
  std::shared_ptr<const ResponseTemplate> response_template;
  std::string description;
  // A built-in template has no anchor, and does not expect the token that ends an answer.
  bool is_built_in = true;
  bool has_reasoning = false;
  bool has_calls = false;
  // If this is not empty, the model reasons only when the template variable of this name is true.
  std::string reasoning_switch;
  // A folder's own template may describe a part in a way from which no syntax can be told.
  std::optional<ReasoningSyntax> reasoning_syntax;
  std::optional<CallSyntax> call_syntax;
  TextSyntax text_syntax;
  // The spellings of the tokens with which the model's family ends an answer.
  std::vector<std::string_view> end_tokens;
  // If the format has no `call_syntax`, this one serves answers that must be calls.
  std::shared_ptr<const AnswerFormat> for_required_calls;
};

// Returns the format for a folder whose chat template has the text `chat_template`. It follows
// `own_template`, the JSON of the folder's response template, unless that is empty or the chat
// template is Harmony's. Otherwise it is put together from the built-in forms whose markers the
// chat template holds, and may have neither reasoning nor calls. `end_token` is the spelling of the
// token that ends an answer. The result is never null. Returns INVALID_ARGUMENT if `own_template`
// cannot be used.
absl::StatusOr<std::shared_ptr<const AnswerFormat>> ChooseAnswerFormat(
    std::string_view own_template, std::string_view chat_template, std::string_view end_token);

// Returns the start of the answer that `prompt` has already written. `continued` is the text of the
// message that the prompt ends in, and is empty if the prompt ends where a new message starts.
std::string_view AnswerPrefix(const AnswerFormat& format, std::string_view prompt,
                              std::string_view continued);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_FORMAT_H_
