#ifndef LORAPLEX_SERVER_REQUESTS_GATED_CALL_H_
#define LORAPLEX_SERVER_REQUESTS_GATED_CALL_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/ops/access.h"
#include "server/ops/memory_budget.h"
#include "server/requests/call_gate.h"
#include "server/requests/prompt_runner.h"
#include "server/requests/responder.h"
#include "server/requests/support/served_model.h"

namespace loraplex {

struct Method {
  enum class Kind { kGenerate, kRead, kChangeAdapters };

  // For the log and the metrics. A literal.
  std::string_view name;
  Kind kind = Kind::kRead;
};

// One call on either front, from its arrival until its answer is written. It decides whether the
// call may run, keeps a draining server alive, and leaves the call's metrics and its line in the
// log.
class GatedCall {
 public:
  GatedCall(CallGate& gate, Method method, const Caller& caller);
  GatedCall(const GatedCall&) = delete;
  GatedCall& operator=(const GatedCall&) = delete;
  // A generation must have ended.
  ~GatedCall();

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
  CallGate& gate_;
  const Method method_;
  const std::string id_;
  const absl::Time arrival_;
  const std::string cache_scope_;
  // The generation shares it, and may outlast the call by a moment.
  const std::shared_ptr<MemoryCharge> memory_;
  absl::Status refusal_;
  // Null if it was refused.
  ServedModel* model_ = nullptr;
  std::shared_ptr<PromptRunner> runner_;
  std::string adapter_;
  absl::StatusCode code_ = absl::StatusCode::kUnknown;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_GATED_CALL_H_
