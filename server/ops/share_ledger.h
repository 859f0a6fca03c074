#ifndef LORAPLEX_SERVER_OPS_SHARE_LEDGER_H_
#define LORAPLEX_SERVER_OPS_SHARE_LEDGER_H_

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/ops/tenants.h"

namespace loraplex {

// A ShareLedger counts how much of one scarce thing, such as places or bytes, each tenant holds.
// Not thread-safe.
class ShareLedger {
 public:
  // A negative amount gives back what was added before.
  void Add(const Tenant& tenant, int64_t amount);

  int64_t total() const { return total_; }
  int64_t HeldBy(const Tenant& tenant) const;

  // Returns the tenant's part of `limit`, rounded up, if that is divided by weight between it and
  // the others that hold something now. An idle tenant thus takes nothing from anyone's share.
  int64_t ShareOf(const Tenant& tenant, int64_t limit) const;

 private:
  struct Account {
    int64_t held = 0;
    int64_t weight = 0;
  };

  // Only tenants that hold something have an account.
  absl::flat_hash_map<std::string, Account> accounts_;
  int64_t total_ = 0;
  // Weights are whole millionths here, so that their sum does not drift.
  int64_t weights_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_SHARE_LEDGER_H_
