#include "server/ops/share_ledger.h"

#include <cmath>

namespace loraplex {
namespace {

int64_t Millionths(const Tenant& tenant) { return std::llround(tenant.weight * 1e6); }

}  // namespace

void ShareLedger::Add(const Tenant& tenant, int64_t amount) {
  Account& account = accounts_[tenant.name];
  total_ += amount;
  account.held += amount;
  weights_ -= account.weight;
  if (account.held == 0) {
    accounts_.erase(tenant.name);
    return;
  }
  // A call that ends may be from before a reload, and have an old weight.
  if (amount > 0) account.weight = Millionths(tenant);
  weights_ += account.weight;
}

int64_t ShareLedger::HeldBy(const Tenant& tenant) const {
  const auto found = accounts_.find(tenant.name);
  return found == accounts_.end() ? 0 : found->second.held;
}

int64_t ShareLedger::ShareOf(const Tenant& tenant, int64_t limit) const {
  const auto found = accounts_.find(tenant.name);
  const int64_t others = weights_ - (found == accounts_.end() ? 0 : found->second.weight);
  if (others == 0) return limit;
  const double own = Millionths(tenant);
  return static_cast<int64_t>(std::ceil(limit * own / (own + others)));
}

}  // namespace loraplex
