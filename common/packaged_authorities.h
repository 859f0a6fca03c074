#ifndef LORAPLEX_COMMON_PACKAGED_AUTHORITIES_H_
#define LORAPLEX_COMMON_PACKAGED_AUTHORITIES_H_

#include <string>

namespace loraplex {

// The file of certificate authorities in the archive of `./run package`, where libcurl's own path
// leads nowhere. Empty if this binary does not run from such an archive. Thread-safe.
const std::string& PackagedAuthorities();

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_PACKAGED_AUTHORITIES_H_
