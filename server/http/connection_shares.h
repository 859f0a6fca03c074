#ifndef LORAPLEX_SERVER_HTTP_CONNECTION_SHARES_H_
#define LORAPLEX_SERVER_HTTP_CONNECTION_SHARES_H_

#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "server/http/http_server.h"
#include "server/ops/share_ledger.h"
#include "server/ops/tenants.h"

namespace loraplex {

// ConnectionShares keeps one tenant from shutting the others out by holding every HTTP connection.
// A connection counts for the tenant of its latest request, also while it is idle. This object must
// outlive the connections. Thread-safe.
class ConnectionShares {
 public:
  explicit ConnectionShares(int32_t max_connections) : max_connections_(max_connections) {}

  // Counts the request's connection for `tenant`. If the request came while all connections were
  // taken, it returns RESOURCE_EXHAUSTED instead, unless other tenants hold some of them and this
  // one is below its share.
  absl::Status Admit(const HttpRequest& request, const std::shared_ptr<const Tenant>& tenant);

 private:
  const int32_t max_connections_;
  std::mutex mutex_;
  ShareLedger ledger_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_CONNECTION_SHARES_H_
