#ifndef LORAPLEX_COMMON_LOOPBACK_H_
#define LORAPLEX_COMMON_LOOPBACK_H_

#include <arpa/inet.h>
#include <netinet/in.h>

#include <string>

namespace loraplex {

// Says whether `host` is a loopback address or "localhost". It resolves no name.
inline bool IsLoopbackHost(const std::string& host) {
  if (in_addr ip = {}; inet_pton(AF_INET, host.c_str(), &ip) == 1) {
    return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  if (in6_addr ip = {}; inet_pton(AF_INET6, host.c_str(), &ip) == 1) {
    return IN6_IS_ADDR_LOOPBACK(&ip);
  }
  return host == "localhost";
}

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_LOOPBACK_H_
