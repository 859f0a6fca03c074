#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_STRING_FORMATS_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_STRING_FORMATS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace loraplex {

// The keywords of a schema that say which strings it allows.
struct StringKeywords {
  std::optional<std::string> format;
  std::optional<std::string> pattern;
  int64_t min_length = 0;
  std::optional<int64_t> max_length;
};

// xgrammar enforces only one of a format, a pattern and a range of lengths. This returns a schema
// with only one of them, whose strings keep to all of `keywords`. If it knows none, it fails with
// INVALID_ARGUMENT and names the keyword at fault.
absl::StatusOr<nlohmann::ordered_json> EnforceableStringSchema(StringKeywords keywords);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_STRING_FORMATS_H_
