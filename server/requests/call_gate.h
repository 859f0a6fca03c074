#ifndef LORAPLEX_SERVER_REQUESTS_CALL_GATE_H_
#define LORAPLEX_SERVER_REQUESTS_CALL_GATE_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/ops/access.h"
#include "server/ops/health.h"
#include "server/ops/memory_budget.h"
#include "server/ops/metrics.h"
#include "server/ops/tracer.h"
#include "server/requests/support/served_model.h"

namespace loraplex {

class PromptRunner;

// The first step of a request, on either front. The server has one gate. It knows whether the
// server takes calls and which calls are open, and it holds what all calls share: the model, the
// memory budget and the metrics. A front passes the gate by making a GatedCall.
//
// The gate starts out closed, and the server calls Open() once the model is loaded. To shut down,
// the server calls Refuse(), waits with AwaitIdle(), and ends the calls that remain with Abort().
// Thread-safe.
class CallGate {
 public:
  // `access` must outlive the gate. ServerOptions describes the other two arguments.
  CallGate(const Access& access, bool share_prefix_cache, int64_t request_memory_bytes)
      : access_(access), share_prefix_cache_(share_prefix_cache), memory_(request_memory_bytes) {}

  // Has calls traced. It must come before the first call.
  void set_tracer(std::unique_ptr<Tracer> tracer) { tracer_ = std::move(tracer); }

  // Starts to admit calls, which until now got UNAVAILABLE. `model` must outlive every call and
  // every Scrape().
  void Open(ServedModel& model);

  // Makes new calls fail with `reason`. Calls that are already open go on.
  void Refuse(const absl::Status& reason);

  // Makes both new calls and open ones fail with `reason`.
  void Abort(const absl::Status& reason);

  // Waits until every admitted call has ended. Returns false if the timeout passes first.
  bool AwaitIdle(absl::Duration timeout);

  // Returns how many calls have arrived while the gate was closed.
  int64_t refusals() const { return refusals_; }

  // The server sets its health here, and the HTTP front reads it to answer probes.
  Health health() const { return health_; }
  void set_health(Health health) { health_ = health; }

  // Returns the metrics as Prometheus text. It has what the key of `caller` may see, or everything
  // if `caller` is null.
  std::string Scrape(const Caller* caller);

 private:
  friend class GatedCall;

  const Access& access_;
  const bool share_prefix_cache_;
  MemoryBudget memory_;
  Metrics metrics_;
  // This is null unless calls are traced.
  std::unique_ptr<Tracer> tracer_;
  std::atomic<Health> health_ = Health();
  std::atomic<int64_t> refusals_ = 0;

  std::mutex mutex_;
  std::condition_variable idle_;
  ServedModel* model_ = nullptr;
  // The error for new calls, which is OK while the gate is open.
  absl::Status refusal_ = absl::UnavailableError("the model is still loading");
  // The error for open calls, which is OK until Abort().
  absl::Status abortion_;
  int open_calls_ = 0;
  absl::flat_hash_set<PromptRunner*> runners_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_CALL_GATE_H_
