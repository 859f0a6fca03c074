#include "backends/models/module_pattern.h"

#include <string>

#include "common/printable.h"
#include "common/status_macros.h"
#include "pcre2.h"

namespace loraplex {

absl::StatusOr<ModulePattern> ModulePattern::Compile(std::string_view expression) {
  const std::string limited = absl::StrCat("(*LIMIT_MATCH=100000)", expression);
  int error = 0;
  size_t offset = 0;
  pcre2_code* const code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(),
                    PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &offset, nullptr);
  if (code == nullptr) return Invalid("not a valid regular expression");
  ModulePattern pattern;
  pattern.code_.reset(code, pcre2_code_free);
  return pattern;
}

absl::StatusOr<bool> ModulePattern::Matches(std::string_view path) const {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(path.data()),
                                 path.size(), 0, 0, match.get(), nullptr);
  if (result >= 0 || result == PCRE2_ERROR_NOMATCH) return result >= 0;
  return Invalid("a regular expression takes too long to match ", Printable(path));
}

}  // namespace loraplex
