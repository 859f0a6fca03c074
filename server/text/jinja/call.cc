#include "server/text/jinja/call.h"

#include <algorithm>

#include "server/text/jinja/error.h"

namespace loraplex::jinja {

void Call::Bind(std::span<const std::string_view> parameters, size_t required,
                std::span<const Value*> bound) const {
  arena.Step(parameters.size() * (1 + keywords.size()));
  if (positional.size() > parameters.size()) {
    Refuse("calling ", name, " with ", positional.size(), " positional arguments");
  }
  for (size_t i = 0; i < positional.size(); ++i) bound[i] = &positional[i];
  for (size_t i = 0; i < keywords.size(); ++i) {
    const size_t place = std::ranges::find(parameters, keywords[i]) - parameters.begin();
    if (place == parameters.size()) Refuse("the argument ", keywords[i], " of ", name);
    if (bound[place]) Fail(name, " got two values for ", keywords[i]);
    bound[place] = &keyword_values[i];
  }
  for (size_t i = 0; i < required; ++i) {
    if (!bound[i]) Fail(name, " lacks its argument ", i + 1);
  }
}

}  // namespace loraplex::jinja
