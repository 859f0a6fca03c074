#ifndef LORAPLEX_COMMON_PRINTABLE_H_
#define LORAPLEX_COMMON_PRINTABLE_H_

#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace loraplex {

// Text from a file, a flag or a client, as short ASCII for an error message or the log.
inline std::string Printable(std::string_view text, size_t max_bytes = 200) {
  return absl::StrCat(absl::CHexEscape(text.substr(0, max_bytes)),
                      text.size() > max_bytes ? "..." : "");
}

// The same for a name or a value, in quotation marks.
inline std::string InQuotes(std::string_view text) {
  return absl::StrCat("\"", Printable(text, 100), "\"");
}

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_PRINTABLE_H_
