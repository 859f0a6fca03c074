#include "server/http/connection_shares.h"

#include "server/ops/retry_time.h"

namespace loraplex {

absl::Status ConnectionShares::Admit(const HttpRequest& request,
                                     const std::shared_ptr<const Tenant>& tenant) {
  {
    const std::lock_guard lock(mutex_);
    const int64_t held = ledger_.HeldBy(*tenant);
    const bool is_crowded_out =
        held < ledger_.total() && held < ledger_.ShareOf(*tenant, max_connections_);
    if (request.over_limit && !is_crowded_out) {
      return RetryLater("all connections are taken (--max_connections)");
    }
    ledger_.Add(*tenant, 1);
  }
  request.adopt_connection(std::shared_ptr<void>(this, [tenant](ConnectionShares* shares) {
    const std::lock_guard lock(shares->mutex_);
    shares->ledger_.Add(*tenant, -1);
  }));
  return absl::OkStatus();
}

}  // namespace loraplex
