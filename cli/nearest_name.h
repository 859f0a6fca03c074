#ifndef LORAPLEX_CLI_NEAREST_NAME_H_
#define LORAPLEX_CLI_NEAREST_NAME_H_

#include <span>
#include <string>
#include <string_view>

namespace loraplex {

// Returns the one of `names` that the fewest edits make of `typed`, or an empty text if none is
// near enough to be what was meant. A name that starts with `typed` counts as near.
std::string NearestName(std::string_view typed, std::span<const std::string> names);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_NEAREST_NAME_H_
