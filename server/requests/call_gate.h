#ifndef LORAPLEX_SERVER_REQUESTS_CALL_GATE_H_
#define LORAPLEX_SERVER_REQUESTS_CALL_GATE_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/ops/access.h"
#include "server/ops/health.h"
#include "server/ops/memory_budget.h"
#include "server/ops/metrics.h"
#include "server/requests/support/served_model.h"

namespace loraplex {

class PromptRunner;

// What the fronts share: the model, whether it takes calls, and the calls that are open.
// Thread-safe.
class CallGate {
 public:
  // `access` must outlive the gate.
  CallGate(const Access& access, bool share_prefix_cache, int64_t request_memory_bytes)
      : access_(access), share_prefix_cache_(share_prefix_cache), memory_(request_memory_bytes) {}

  // Before this, calls get UNAVAILABLE. `model` must outlive every call and scrape.
  void Open(ServedModel& model);

  // New calls get `reason` from now on.
  void Refuse(const absl::Status& reason);

  // So do the open ones.
  void Abort(const absl::Status& reason);

  // Waits until no call that was admitted is open. False if the time has passed first.
  bool AwaitIdle(absl::Duration timeout);

  // How many calls came while it took none.
  int64_t refusals() const { return refusals_; }

  Health health() const { return health_; }
  void set_health(Health health) { health_ = health; }

  // Returns the metrics. They name adapters only if `caller` may list them, or is null.
  std::string Scrape(const Caller* caller);

 private:
  friend class GatedCall;

  const Access& access_;
  const bool share_prefix_cache_;
  MemoryBudget memory_;
  Metrics metrics_;
  std::atomic<Health> health_ = Health();
  std::atomic<int64_t> refusals_ = 0;

  std::mutex mutex_;
  std::condition_variable idle_;
  ServedModel* model_ = nullptr;
  absl::Status refusal_ = absl::UnavailableError("the model is still loading");
  absl::Status abortion_;
  int open_calls_ = 0;
  absl::flat_hash_set<PromptRunner*> runners_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_CALL_GATE_H_
