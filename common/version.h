#ifndef LORAPLEX_COMMON_VERSION_H_
#define LORAPLEX_COMMON_VERSION_H_

#include <string_view>

namespace loraplex {

// The version of Loraplex. The Helm chart has the same one, and a test compares the two.
inline constexpr std::string_view kVersion = "0.2.0";

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_VERSION_H_
