#ifndef LORAPLEX_CLI_ENUM_FLAG_H_
#define LORAPLEX_CLI_ENUM_FLAG_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
#include "backends/parallel/option_spellings.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {

// Returns the value that the flag spells, or INVALID_ARGUMENT with the names that it may have.
template <typename Enum, size_t kCount>
absl::StatusOr<Enum> ReadEnumFlag(const absl::Flag<std::string>& flag,
                                  const Spelling<Enum> (&spellings)[kCount]) {
  const std::string text = absl::GetFlag(flag);
  std::vector<std::string_view> names;
  for (const auto& [name, value] : spellings) {
    if (name == text) return value;
    if (!name.empty()) names.push_back(name);
  }
  return Invalid("--", absl::GetFlagReflectionHandle(flag).Name(), " must be ",
                 absl::StrJoin(names.begin(), names.end() - 1, ", "), " or ", names.back(),
                 ", not ", InQuotes(text));
}

}  // namespace loraplex

#endif  // LORAPLEX_CLI_ENUM_FLAG_H_
