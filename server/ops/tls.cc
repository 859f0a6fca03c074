#include "server/ops/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <string_view>
#include <utility>

#include "common/printable.h"
#include "common/status_macros.h"
#include "common/whole_file.h"

namespace loraplex {
namespace {

absl::Status Unusable(std::string_view flag, const std::filesystem::path& file,
                      std::string_view wanted) {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return Invalid(flag, ": ", InQuotes(file.string()), " is not ", wanted, " (",
                 reason != nullptr ? reason : "no reason given", ")");
}

absl::StatusOr<std::string> ReadPem(std::string_view flag, const std::filesystem::path& file) {
  if (file.empty()) return "";
  absl::StatusOr<std::string> text = ReadWholeFile(file, /*max_bytes=*/16 << 20);
  RETURN_IF_ERROR(WithContext(text.status(), flag));
  return text;
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeContext(const TlsFiles& files) {
  ERR_clear_error();
  std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  if (context == nullptr) return absl::InternalError("OpenSSL cannot be set up");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
  // OpenSSL would ask for an encrypted key's password on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });

  if (SSL_CTX_use_certificate_chain_file(context, files.certificate.c_str()) != 1) {
    return Unusable("--tls_cert_file", files.certificate, "a PEM certificate");
  }
  if (SSL_CTX_use_PrivateKey_file(context, files.private_key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return Unusable("--tls_key_file", files.private_key,
                    "the unencrypted PEM key of --tls_cert_file");
  }
  if (files.client_ca.empty()) return owner;

  if (SSL_CTX_load_verify_file(context, files.client_ca.c_str()) != 1) {
    return Unusable("--tls_client_ca_file", files.client_ca, "a PEM certificate");
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // Without one, a client that tries to resume a session is turned away.
  constexpr unsigned char kSessionScope[] = "loraplex";
  SSL_CTX_set_session_id_context(context, kSessionScope, sizeof kSessionScope);
  return owner;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Certificates>> ReadTlsFiles(const TlsFiles& files) {
  if (files.certificate.empty()) return nullptr;
  Certificates read;
  ASSIGN_OR_RETURN(read.certificate, ReadPem("--tls_cert_file", files.certificate));
  ASSIGN_OR_RETURN(read.private_key, ReadPem("--tls_key_file", files.private_key));
  ASSIGN_OR_RETURN(read.client_ca, ReadPem("--tls_client_ca_file", files.client_ca));
  ASSIGN_OR_RETURN(read.context, MakeContext(files));
  return std::make_shared<const Certificates>(std::move(read));
}

}  // namespace loraplex
