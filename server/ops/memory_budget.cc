#include "server/ops/memory_budget.h"

#include "absl/strings/str_cat.h"
#include "server/ops/retry_time.h"

namespace loraplex {
namespace {

constexpr int64_t kSmallCallBytes = 1 << 20;

// How many sixteenths of the room each kind of call must leave free.
constexpr int64_t kKeptByNew = 4;
constexpr int64_t kKeptByGrowth = 2;
constexpr int64_t kKeptBySmall = 1;

int64_t Usable(int64_t room, int64_t kept_sixteenths) { return room - room / 16 * kept_sixteenths; }

}  // namespace

int64_t MemoryBudget::used() const {
  const std::lock_guard lock(mutex_);
  return ledger_.total();
}

absl::Status MemoryCharge::Add(int64_t bytes, Kind kind) {
  const std::lock_guard lock(budget_.mutex_);
  ShareLedger& ledger = budget_.ledger_;
  const int64_t limit = budget_.limit_;
  const int64_t needed = held_ + bytes;
  const int64_t kept = needed <= kSmallCallBytes ? kKeptBySmall
                       : kind == Kind::kGrowth   ? kKeptByGrowth
                                                 : kKeptByNew;
  if (needed > Usable(limit, kept)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the request and its answer need more than the ", Usable(limit, kept),
                     " bytes that one call may have of --request_memory_bytes; ask for less"));
  }
  const int64_t own = ledger.HeldBy(*tenant_);
  const int64_t left_by_others = limit - (ledger.total() - own);
  const bool fits =
      own + bytes <= ledger.ShareOf(*tenant_, limit)
          ? own + bytes <= Usable(left_by_others, kept)
          : ledger.total() + bytes <= Usable(limit, kind == Kind::kNew ? kKeptByNew : kept);
  if (!fits) {
    return RetryLater(absl::StrCat(
        tenant_->sees_server ? "" : "this tenant's ", "open requests and undelivered answers hold ",
        tenant_->sees_server ? ledger.total() : own, " of ", limit,
        " bytes (--request_memory_bytes), and there is no room for ", bytes, " more"));
  }
  ledger.Add(*tenant_, bytes);
  held_ += bytes;
  return absl::OkStatus();
}

void MemoryCharge::Remove(int64_t bytes) {
  const std::lock_guard lock(budget_.mutex_);
  held_ -= bytes;
  budget_.ledger_.Add(*tenant_, -bytes);
}

}  // namespace loraplex
