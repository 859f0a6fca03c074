#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_RESPONSE_TEMPLATE_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_RESPONSE_TEMPLATE_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/ordered_json.h"
#include "server/text/answers/content_parser.h"
#include "server/text/answers/pattern.h"

namespace loraplex {

// A response template is how transformers describes a model's answers, under the key
// `response_template` of tokenizer_config.json. It divides an answer into regions. Each belongs to
// a field, and lies between that field's opening and closing delimiters. Text outside all of them
// belongs to the implicit field, which is the one without an opening delimiter, or else to none.
struct ResponseTemplate {
  enum class Part { kText, kReasoning, kCalls };

  struct Field {
    // Returns the value of a region whose opening delimiter had the named `groups`, or nothing if
    // `body` is malformed.
    std::optional<OrderedJson> Value(std::string_view body,
                                     const std::map<std::string, std::string>& groups) const;

    Part part = Part::kText;
    std::optional<Pattern> open;
    // Without it, a region lasts until the answer ends.
    std::optional<Pattern> close;

    // For text and reasoning: whether a region loses the white space at its ends, and what goes
    // between two regions.
    bool strips = true;
    std::optional<std::string> join;

    // For calls: how a region is parsed, and the shape that its value is then put into.
    ContentParser parse;
    bool is_json = false;
    OrderedJson transform;
    bool transforms_each = false;
  };

  // Returns INVALID_ARGUMENT for a malformed template, and for one with a field that has no place
  // in an answer of the API.
  static absl::StatusOr<ResponseTemplate> Parse(const OrderedJson& description);

  // Returns null if no field holds `part`.
  const Field* Find(Part part) const;

  // Returns what follows the last anchor in `prompt`: the start of the answer, as far as the prompt
  // has written it. A prompt without an anchor is returned whole, as transformers does.
  std::string_view AfterAnchor(std::string_view prompt) const;

  // The fields are sorted by name, which settles ties between delimiters. No two hold the same
  // part.
  std::vector<Field> fields;
  std::optional<Pattern> anchor;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_RESPONSE_TEMPLATE_H_
