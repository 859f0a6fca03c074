#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_REGEX_DIALECT_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_REGEX_DIALECT_H_

// xgrammar always matches a whole text, takes anchors only at the two ends of an expression, lets a
// dot match a line break, and needs the patterns of a schema in ASCII. These functions respell a
// regular expression, which must be UTF-8, to fit. They leave its errors for xgrammar to find.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace loraplex {

// Respells an expression that is to match a whole text.
std::string RespellRegex(std::string_view regex);

// Respells the `pattern` of a schema. An alternative that is anchored at only one end stays open at
// the other.
std::string RespellPattern(std::string_view pattern);

// Respells a `pattern` so that it also keeps to a range of lengths. Returns nothing unless the
// pattern repeats one character or class with * or +.
std::optional<std::string> RespellPattern(std::string_view pattern, int64_t min_length,
                                          std::optional<int64_t> max_length);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_REGEX_DIALECT_H_
