#ifndef LORAPLEX_SERVER_OPS_TLS_H_
#define LORAPLEX_SERVER_OPS_TLS_H_

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

struct ssl_ctx_st;

namespace loraplex {

// The paths of the server's PEM files. If all are empty, the fronts speak plaintext.
struct TlsFiles {
  std::filesystem::path certificate;
  std::filesystem::path private_key;
  // If this file is given, a client needs a certificate that one of the authorities in it has
  // signed.
  std::filesystem::path client_ca;
};

// The contents of the TlsFiles, after they have been read and found to work together.
struct Certificates {
  // gRPC takes the files as PEM text.
  std::string certificate;
  std::string private_key;
  std::string client_ca;
  // The HTTP front takes them as an OpenSSL context, which accepts TLS 1.2 or later.
  std::shared_ptr<ssl_ctx_st> context;
};

// Reads and checks the files. Returns null if `files` names no certificate. An error names the flag
// of the file at fault.
absl::StatusOr<std::shared_ptr<const Certificates>> ReadTlsFiles(const TlsFiles& files);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_TLS_H_
