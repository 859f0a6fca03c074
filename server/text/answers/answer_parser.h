#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_PARSER_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_PARSER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/text/answers/pattern.h"

namespace loraplex {

class ArgumentTypes;
struct ResponseTemplate;

struct ToolCall {
  std::string name;
  // A JSON object, as text.
  std::string arguments;

  bool operator==(const ToolCall&) const = default;
};

// The parts of an answer, or what is new of them.
struct AnswerParts {
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> calls;

  bool operator==(const AnswerParts&) const = default;
};

// The marks that stand around a string among the arguments of a call.
struct Quotes {
  std::string_view open;
  std::string_view close;
  // Whether a backslash escapes the next character.
  bool has_escapes = false;
};

// How one answer is to be parsed.
struct ParserSettings {
  std::shared_ptr<const ResponseTemplate> response_template;
  // The start of the answer that the prompt has written, such as "<think>". It sets the parser's
  // state, and is not returned.
  std::string prefix;
  // A part that is not read stays in the text, with its delimiters.
  bool reads_reasoning = true;
  bool reads_calls = true;
  // Whether the answer ends with its first call.
  bool one_call = false;
  // These are set if a grammar keeps calls well-formed. A delimiter between them is then data.
  std::optional<Quotes> quotes;
  // Whether a grammar lets nothing follow the text. A delimiter inside the text is then data.
  bool text_is_last = false;
  // The types that arguments are cast to, by the name of their tool.
  std::map<std::string, std::shared_ptr<const ArgumentTypes>> argument_types;
};

// An AnswerParser divides a model's answer into text, reasoning and tool calls while the answer is
// being written. Text and reasoning come out as soon as they cannot be part of a delimiter, and a
// call comes out when it is whole. The result does not depend on how the answer is cut into pieces.
//
// The result is that of `parse_response` in transformers, with two differences. A malformed call
// comes back as text, where transformers fails. And if a field that does not repeat has several
// regions, all are kept, on separate lines, where transformers keeps the last.
//
// Time is linear in the answer. A delimiter whose regex would need more is no longer looked for.
// The parser keeps the whole answer in memory. It is movable, and is not thread-safe.
class AnswerParser {
 public:
  explicit AnswerParser(ParserSettings settings);

  // Takes the next piece, which must be whole UTF-8, and adds what is now certain to `news`.
  void Push(std::string_view text, AnswerParts& news);

  // Does the same for the spelling of a special token. It counts in delimiters and in calls, but is
  // left out of text and reasoning.
  void PushSpecial(std::string_view spelling, AnswerParts& news);

  // Ends the answer, and adds what was held back. If the answer `was_cut` short, a call that may
  // lack some of its arguments counts as malformed.
  void Finish(bool was_cut, AnswerParts& news);

  // Whether the answer so far ends inside its reasoning.
  bool in_reasoning() const;

  bool has_calls() const { return has_calls_; }

  // Whether the answer has had its one call. From then on, the parser ignores its input.
  bool is_complete() const { return has_calls_ && settings_.one_call; }

 private:
  static constexpr int kNoField = -1;

  // The search for one delimiter, which never goes back over text that it has ruled out.
  struct Watch {
    int field;
    bool opens;
    Pattern::Match match;
    // The size that the answer had at the last search.
    size_t searched = 0;
    // The steps that all searches have taken.
    int64_t steps = 0;
  };

  // The state of the text, or of the reasoning.
  struct Prose {
    bool in_region = false;
    bool had_region = false;
    bool region_has_text = false;
    bool has_text = false;
    // This white space is dropped if the region ends with it.
    std::string held_space;
  };

  void Advance(bool at_end, AnswerParts& news);
  bool IsActive(const Watch& watch) const;
  void Search(Watch& watch, bool at_end);
  bool IsInString(size_t position);
  void Cross(Watch& watch, AnswerParts& news);
  void ConsumeUpTo(size_t end, AnswerParts& news);
  void CloseRegion(size_t body_end, bool may_be_whole, AnswerParts& news);
  bool ReadCalls(std::string_view body, AnswerParts& news);
  // These take kNoField to mean text, for a template without a field for it.
  Prose& ProseOf(int field);
  void Write(int field, size_t begin, size_t end, AnswerParts& news);
  void Append(int field, std::string_view text, AnswerParts& news);

  ParserSettings settings_;
  std::vector<Watch> watches_;
  int implicit_ = kNoField;
  int text_field_ = kNoField;

  // The prefix and the answer so far. All positions are offsets into it.
  std::string answer_;
  size_t prefix_end_;
  // The start and end of each special token that may still have to be left out.
  std::deque<std::pair<size_t, size_t>> specials_;
  // Everything before this position has been given to a region.
  size_t position_ = 0;

  // The field of the open region, and the delimiter that opened it unless it is implicit.
  int current_ = kNoField;
  Pattern::Match opening_{.begin = std::string::npos};
  // IsInString() has read the open call up to here.
  size_t scanned_ = 0;
  bool in_string_ = false;

  Prose text_;
  Prose reasoning_;
  bool has_calls_ = false;
  bool ended_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_ANSWER_PARSER_H_
