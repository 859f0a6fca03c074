#ifndef LORAPLEX_SERVER_TEXT_JINJA_ERROR_H_
#define LORAPLEX_SERVER_TEXT_JINJA_ERROR_H_

#include <string>

#include "absl/strings/str_cat.h"

namespace loraplex::jinja {

// Any step of parsing or rendering can fail, and no failure is recovered from, so the code in this
// folder throws an Error. The class Template catches it, and gives its own callers a status.
struct Error {
  std::string message;
  int line = 0;  // 0 if the thrower does not know it
};

template <typename... Pieces>
[[noreturn, gnu::cold]] void FailAt(int line, const Pieces&... pieces) {
  throw Error{absl::StrCat(pieces...), line};
}

// Use Fail() and FailAt() for a mistake that Jinja would reject too.
template <typename... Pieces>
[[noreturn, gnu::cold]] void Fail(const Pieces&... pieces) {
  FailAt(0, pieces...);
}

// Use Refuse() and RefuseAt() for a construct that Jinja may render, but that is outside the subset
// supported here.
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
