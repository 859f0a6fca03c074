#ifndef LORAPLEX_SERVER_TEXT_ANSWERS_CONTENT_PARSER_H_
#define LORAPLEX_SERVER_TEXT_ANSWERS_CONTENT_PARSER_H_

#include <functional>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/ordered_json.h"

namespace loraplex {

// A ContentParser turns the UTF-8 text between a field's delimiters into a value. It returns
// nothing if the text is malformed, and takes linear time.
using ContentParser = std::function<std::optional<OrderedJson>(std::string_view)>;

// Returns the parser that a response template calls `name`: text, int, float, bool, json,
// xml-inline or kv-lines. A null `name` means text, and `arguments` is its content_args. Returns
// INVALID_ARGUMENT if either is bad.
absl::StatusOr<ContentParser> MakeContentParser(const OrderedJson& name,
                                                const OrderedJson& arguments);

// These read a number as Python's int() and float() do, but take only ASCII digits and finite
// values.
std::optional<OrderedJson> ParseInteger(std::string_view text);
std::optional<double> ParseFloat(std::string_view text);

// Removes the white space at both ends, as Python's strip() does.
std::string_view Stripped(std::string_view text);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_ANSWERS_CONTENT_PARSER_H_
