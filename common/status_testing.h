#ifndef LORAPLEX_COMMON_STATUS_TESTING_H_
#define LORAPLEX_COMMON_STATUS_TESTING_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace loraplex {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr that has `code` and whose message contains `text`.
MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && status.message().find(text) != std::string::npos;
}

}  // namespace loraplex

#define ASSERT_OK(expression) ASSERT_EQ(::loraplex::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::loraplex::StatusOf(expression), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(target, expression) \
  LORAPLEX_ASSERT_OK_AND_ASSIGN(LORAPLEX_JOIN(status_or_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define LORAPLEX_ASSERT_OK_AND_ASSIGN(holder, target, expression) \
  auto holder = (expression);                                     \
  ASSERT_OK(holder);                                              \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // LORAPLEX_COMMON_STATUS_TESTING_H_
