#ifndef LORAPLEX_SERVER_TEXT_JINJA_PRINTING_H_
#define LORAPLEX_SERVER_TEXT_JINJA_PRINTING_H_

#include <optional>
#include <string_view>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// Converts `value` to text as Python's str() does. It refuses the objects that Python would print
// with their address or their class.
Text ToText(Arena& arena, const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  // Without an indent, everything is written on one line.
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

// Converts `value` to JSON as Python's json.dumps() does.
Text ToJson(Arena& arena, const Value& value, const JsonStyle& style);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_PRINTING_H_
