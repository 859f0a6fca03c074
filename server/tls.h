#ifndef LORAPLEX_SERVER_TLS_H_
#define LORAPLEX_SERVER_TLS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/server_options.h"

struct ssl_ctx_st;

namespace loraplex {

// OpenSSL's settings for a server of TLS 1.2 or later. An error names the flag of the file at
// fault.
absl::StatusOr<std::shared_ptr<ssl_ctx_st>> ReadTlsFiles(const TlsFiles& files);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TLS_H_
