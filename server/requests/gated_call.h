#ifndef LORAPLEX_SERVER_REQUESTS_GATED_CALL_H_
#define LORAPLEX_SERVER_REQUESTS_GATED_CALL_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/ops/access.h"
#include "server/ops/memory_budget.h"
#include "server/ops/tenants.h"
#include "server/requests/call_gate.h"
#include "server/requests/prompt_runner.h"
#include "server/requests/responder.h"
#include "server/requests/support/served_model.h"

namespace loraplex {

// The gRPC method or HTTP route that a call asks for. Its kind decides which key the call needs,
// and how the call is counted and logged.
struct Method {
  // kGenerate is for every call that runs prompts, also to classify or embed them.
  //
  // kUpload admits whoever may change adapters, and tenants that have upload patterns. Its handler
  // must still ask Tenant::MayUpload() about the id.
  enum class Kind { kGenerate, kRead, kChangeAdapters, kUpload };

  // The name in the log and the metrics. It must be a string literal.
  std::string_view name;
  Kind kind = Kind::kRead;
};

// One client's call, from its arrival at the CallGate until its answer is written. The constructor
// decides whether the call may run. While an admitted call exists, a draining server waits for it.
//
// A front makes a GatedCall for each request, before it parses the request, and asks Check()
// whether to go on. It then answers the call itself or starts Generate(). Whether or not the call
// was admitted, the front calls Record(), which updates the metrics. The destructor writes the
// call's line in the log, and its trace.
class GatedCall {
 public:
  GatedCall(CallGate& gate, Method method, const Caller& caller);
  GatedCall(const GatedCall&) = delete;
  GatedCall& operator=(const GatedCall&) = delete;
  // If Generate() was called, its responder must have had End() before the call is destroyed.
  ~GatedCall();

  // Returns the request id. This is the id that the caller sent if that is short and plain, and
  // otherwise a random one.
  const std::string& id() const { return id_; }

  // Returns OK if the call may go on, or else the error that the front must answer with. A call is
  // refused because of its key, for want of memory, or because the server was starting or draining
  // when the call came, or has stopped since. Thread-safe.
  absl::Status Check() const;

  // Returns the tenant that the call is made for. It is null only if the caller's key was refused.
  const std::shared_ptr<const Tenant>& tenant() const { return tenant_; }

  // Returns the model. Use it only after Check() has returned OK.
  ServedModel& model() const { return *model_; }

  // Returns the call's share of the memory budget. The front adds to it whatever the front
  // allocates for the call. Generate() does the same for prompts and outputs.
  MemoryCharge& memory() const { return *memory_; }

  // Starts a PromptRunner, which sends the outputs of `request` to `responder`. If the call was
  // refused, it ends `responder` with Check()'s error instead. Call it once at most.
  void Generate(const v1::GenerateRequest& request, Responder& responder, GenerateOptions options);

  // Gives back the memory that was charged for the outputs in `message`. A stream calls it after it
  // has written the message. Thread-safe.
  void Delivered(const v1::GenerateStreamResponse& message);

  // Stops generating, because the client has left. It does nothing before Generate().
  void Cancel();

  // Counts an upload of `bytes` as the adapter `id`, which has been stored. It comes before
  // Record().
  void CountUpload(std::string_view id, int64_t bytes);

  // Counts the call in the metrics, and keeps its status code for the log. Call it once, before the
  // client hears of `outcome`.
  void Record(const absl::Status& outcome);

 private:
  CallGate& gate_;
  const Method method_;
  const std::string id_;
  const absl::Time arrival_;
  std::shared_ptr<const Tenant> tenant_;
  // The runner shares the charge, because the runner may outlast the call by a moment. It is null
  // if `tenant_` is.
  std::shared_ptr<MemoryCharge> memory_;
  absl::Status refusal_;
  // This is null if the call was refused.
  ServedModel* model_ = nullptr;
  std::shared_ptr<PromptRunner> runner_;
  TraceParent trace_parent_;
  bool speculate_ = true;
  std::string adapter_;
  std::optional<int64_t> uploaded_bytes_;
  std::string reason_;
  absl::StatusCode code_ = absl::StatusCode::kUnknown;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_GATED_CALL_H_
