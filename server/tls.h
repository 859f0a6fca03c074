#ifndef LORAPLEX_SERVER_TLS_H_
#define LORAPLEX_SERVER_TLS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/server_options.h"

struct ssl_ctx_st;

namespace loraplex {

// What TlsFiles held, once it is known to work.
struct Certificates {
  // PEM, for gRPC.
  std::string certificate;
  std::string private_key;
  std::string client_ca;
  // The same, for a server of TLS 1.2 or later.
  std::shared_ptr<ssl_ctx_st> context;
};

// Null without a certificate. An error names the flag of the file at fault.
absl::StatusOr<std::shared_ptr<const Certificates>> ReadTlsFiles(const TlsFiles& files);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TLS_H_
