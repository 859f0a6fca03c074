#ifndef LORAPLEX_SERVER_TEXT_JINJA_ERROR_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ERROR_H_

#include <string>

#include "absl/strings/str_cat.h"

namespace loraplex::jinja {

// Any step of parsing or rendering can fail, and no failure is recovered from, so the code in this
// folder throws. Template catches, and hands its callers a status.
struct Error {
  std::string message;
  int line = 0;  // 0 if the thrower does not know it
};

template <typename... Pieces>
[[noreturn, gnu::cold]] void FailAt(int line, const Pieces&... pieces) {
  throw Error{absl::StrCat(pieces...), line};
}

// For what fails in Jinja too.
template <typename... Pieces>
[[noreturn, gnu::cold]] void Fail(const Pieces&... pieces) {
  FailAt(0, pieces...);
}

// For what Jinja may render, but lies outside the subset.
template <typename... Pieces>
[[noreturn, gnu::cold]] void RefuseAt(int line, const Pieces&... construct) {
  FailAt(line, construct..., " is not supported");
}

template <typename... Pieces>
[[noreturn, gnu::cold]] void Refuse(const Pieces&... construct) {
  RefuseAt(0, construct...);
}

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_ERROR_H_
