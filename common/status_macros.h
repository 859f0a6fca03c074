#ifndef LORAPLEX_COMMON_STATUS_MACROS_H_
#define LORAPLEX_COMMON_STATUS_MACROS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace loraplex {

// Returns `status` with "context: " before its message. An OK status stays OK.
inline absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

// An INVALID_ARGUMENT status whose message is `pieces`, joined.
template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

}  // namespace loraplex

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

// `target` is a declaration or an lvalue. Expands to several statements.
#define ASSIGN_OR_RETURN(target, expression) \
  LORAPLEX_ASSIGN_OR_RETURN(LORAPLEX_JOIN(status_or_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LORAPLEX_ASSIGN_OR_RETURN(holder, target, expression) \
  auto holder = (expression);                                 \
  if (!holder.ok()) return std::move(holder).status();        \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)
#define LORAPLEX_JOIN(a, b) LORAPLEX_JOIN_EXPANDED(a, b)
#define LORAPLEX_JOIN_EXPANDED(a, b) a##b

#endif  // LORAPLEX_COMMON_STATUS_MACROS_H_
