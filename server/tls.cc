#include "server/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cstring>
#include <string_view>

#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

absl::Status Unusable(std::string_view flag, const std::filesystem::path& file,
                      std::string_view wanted) {
  const unsigned long error = ERR_peek_error();
  const char* reason = ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error))
                                               : ERR_reason_error_string(error);
  ERR_clear_error();
  return Invalid(flag, ": ", InQuotes(file.string()), " is not ", wanted, " (",
                 reason != nullptr ? reason : "no reason given", ")");
}

}  // namespace

absl::StatusOr<std::shared_ptr<SSL_CTX>> ReadTlsFiles(const TlsFiles& files) {
  ERR_clear_error();
  const std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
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

}  // namespace loraplex
