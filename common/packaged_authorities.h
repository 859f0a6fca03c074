#ifndef LORAPLEX_COMMON_PACKAGED_AUTHORITIES_H_
#define LORAPLEX_COMMON_PACKAGED_AUTHORITIES_H_

#include <string>

namespace loraplex {

// Returns the path of the certificate authorities that `./run package` puts in its archive. A
// packaged binary needs them because the path built into libcurl does not exist where the archive
// is unpacked. The result is empty if this binary does not run from such an archive. Thread-safe.
const std::string& PackagedAuthorities();

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_PACKAGED_AUTHORITIES_H_
