#ifndef LORAPLEX_SERVER_OPS_TLS_H_
#define LORAPLEX_SERVER_OPS_TLS_H_

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

struct ssl_ctx_st;

namespace loraplex {

// PEM files. With none, the fronts speak plaintext.
struct TlsFiles {
  std::filesystem::path certificate;
  std::filesystem::path private_key;
  // If given, a client needs a certificate that one of these has signed.
  std::filesystem::path client_ca;
};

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

#endif  // LORAPLEX_SERVER_OPS_TLS_H_
