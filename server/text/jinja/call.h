#ifndef LORAPLEX_SERVER_TEXT_JINJA_CALL_H_
#define LORAPLEX_SERVER_TEXT_JINJA_CALL_H_

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "server/text/jinja/arena.h"

namespace loraplex::jinja {

// One call of a filter, test, method, function or macro.
struct Call {
  Arena& arena;
  std::string_view name;
  std::span<const Value> positional;
  std::span<const std::string> keywords;
  std::span<const Value> keyword_values;

  // Matches the arguments to `parameters` as Python does, and puts the argument for each parameter
  // in `bound`. The first `required` parameters must be given. A parameter without an argument gets
  // null. A parameter named "" cannot be given by keyword.
  void Bind(std::span<const std::string_view> parameters, size_t required,
            std::span<const Value*> bound) const;

  template <size_t N>
  std::array<const Value*, N> Bind(const std::string_view (&parameters)[N],
                                   size_t required = 0) const {
    std::array<const Value*, N> bound{};
    Bind(parameters, required, bound);
    return bound;
  }

  void BindNothing() const { Bind({}, 0, {}); }
};

// These test an optional argument, which Bind() leaves null if the call omits it.
inline bool IsGiven(const Value* argument) { return argument && !argument->Is<None>(); }
inline bool IsTrue(const Value* argument) { return argument && argument->IsTrue(); }

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_CALL_H_
