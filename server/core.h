#ifndef LORAPLEX_SERVER_CORE_H_
#define LORAPLEX_SERVER_CORE_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/access.h"
#include "server/generation.h"
#include "server/health.h"
#include "server/memory_budget.h"
#include "server/metrics.h"
#include "server/served_model.h"

namespace loraplex {

// What the fronts share: the model, whether it takes calls, and the calls that are open.
// Thread-safe.
class Core {
 public:
  // `access` must outlive the core.
  Core(const Access& access, const ServerOptions& options)
      : access_(access),
        share_prefix_cache_(options.share_prefix_cache),
        memory_(options.request_memory_bytes) {}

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
  friend class ClientCall;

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
  absl::flat_hash_set<Generation*> generations_;
};

struct Method {
  enum class Kind { kGenerate, kRead, kChangeAdapters };

  // For the log and the metrics. A literal.
  std::string_view name;
  Kind kind = Kind::kRead;
};

// One call on either front, from its arrival until its answer is written. It decides whether the
// call may run, keeps a draining server alive, and leaves the call's metrics and its line in the
// log.
class ClientCall {
 public:
  ClientCall(Core& core, Method method, const Caller& caller);
  ClientCall(const ClientCall&) = delete;
  ClientCall& operator=(const ClientCall&) = delete;
  // A generation must have ended.
  ~ClientCall();

  // The caller's own, if it is short and plain, or else a random one.
  const std::string& id() const { return id_; }

  // OK, or the error that must be the answer: for its key, for want of memory, or because the
  // server is starting, was draining when the call came, or has stopped since. Thread-safe.
  absl::Status Check() const;

  // Only if Check() has been OK.
  ServedModel& model() const { return *model_; }

  // The front adds to this what it allocates for the call. A generation adds its own.
  MemoryCharge& memory() const { return *memory_; }

  // Starts a generation, or ends `responder` with Check()'s error. Call it once at most.
  void Generate(const v1::GenerateRequest& request, Responder& responder, GenerateOptions options);

  // Gives back the memory of outputs that a stream has written. Thread-safe.
  void Delivered(const v1::GenerateStreamResponse& message);

  // For when the client has left. Does nothing before Generate().
  void Cancel();

  // Counts the call. Call it once, before the client hears of `outcome`.
  void Record(const absl::Status& outcome);

 private:
  Core& core_;
  const Method method_;
  const std::string id_;
  const absl::Time arrival_;
  const std::string cache_scope_;
  // The generation shares it, and may outlast the call by a moment.
  const std::shared_ptr<MemoryCharge> memory_;
  absl::Status refusal_;
  // Null if it was refused.
  ServedModel* model_ = nullptr;
  std::shared_ptr<Generation> generation_;
  std::string adapter_;
  absl::StatusCode code_ = absl::StatusCode::kUnknown;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_CORE_H_
