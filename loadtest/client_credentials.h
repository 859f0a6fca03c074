#ifndef LORAPLEX_LOADTEST_CLIENT_CREDENTIALS_H_
#define LORAPLEX_LOADTEST_CLIENT_CREDENTIALS_H_

#include <string>

namespace loraplex {

// How a client and its server know each other. By default they do not.
struct ClientCredentials {
  // Sent with every call, unless empty.
  std::string api_key;
  bool tls = false;
  // PEM text. Without `ca_certificates`, the system's are trusted.
  std::string ca_certificates;
  std::string certificate;
  std::string private_key;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_CLIENT_CREDENTIALS_H_
