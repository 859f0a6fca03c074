#ifndef LORAPLEX_LOADTEST_CLIENT_CREDENTIALS_H_
#define LORAPLEX_LOADTEST_CLIENT_CREDENTIALS_H_

#include <string>

namespace loraplex {

// How a client and its server authenticate each other. By default neither does.
struct ClientCredentials {
  // The key is sent with every call, unless it is empty.
  std::string api_key;
  bool tls = false;
  // These hold PEM text. If `ca_certificates` is empty, the system's authorities are trusted.
  std::string ca_certificates;
  std::string certificate;
  std::string private_key;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_CLIENT_CREDENTIALS_H_
