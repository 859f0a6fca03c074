#ifndef LORAPLEX_SERVER_OPS_MEMORY_BUDGET_H_
#define LORAPLEX_SERVER_OPS_MEMORY_BUDGET_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "server/ops/share_ledger.h"
#include "server/ops/tenants.h"

namespace loraplex {

// Limits the memory that open requests and undelivered answers take, on both fronts together. Each
// call has a MemoryCharge, and adds an estimate to it before it allocates.
//
// The top of the budget is held in reserve, so that a flood of requests harms as few other calls as
// possible. New work may fill three quarters of the budget. Calls that are under way may grow until
// seven eighths are full, and small calls until fifteen sixteenths are.
//
// For a tenant that is within its share, those are fractions of what the other tenants leave. So it
// finds room however many have come before it. Thread-safe.
class MemoryBudget {
 public:
  explicit MemoryBudget(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t used() const;

 private:
  friend class MemoryCharge;

  const int64_t limit_;
  mutable std::mutex mutex_;
  ShareLedger ledger_;
};

// The part of the budget that one call holds. All of it goes back when the charge is destroyed.
// Thread-safe.
class MemoryCharge {
 public:
  // Says whether bytes are for new work or for a call under way, which may fill more of the budget.
  enum class Kind { kNew, kGrowth };

  // `budget` must outlive the charge.
  MemoryCharge(MemoryBudget& budget, std::shared_ptr<const Tenant> tenant)
      : budget_(budget), tenant_(std::move(tenant)) {}
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;
  ~MemoryCharge() { Remove(held_); }

  // Takes `bytes` from the budget. If they do not all fit, it takes none and returns
  // RESOURCE_EXHAUSTED, with a time to retry unless they never could. It never waits.
  absl::Status Add(int64_t bytes, Kind kind = Kind::kNew);

  // Gives back bytes that Add() took.
  void Remove(int64_t bytes);

  // Runs `work`, which returns a Status or a StatusOr, with `bytes` added for as long as it runs.
  template <typename Work>
  auto While(int64_t bytes, const Work& work) -> decltype(work()) {
    if (absl::Status room = Add(bytes, Kind::kGrowth); !room.ok()) return room;
    auto result = work();
    Remove(bytes);
    return result;
  }

 private:
  MemoryBudget& budget_;
  const std::shared_ptr<const Tenant> tenant_;
  // The budget's mutex guards this.
  int64_t held_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_MEMORY_BUDGET_H_
