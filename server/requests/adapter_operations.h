#ifndef LORAPLEX_SERVER_REQUESTS_ADAPTER_OPERATIONS_H_
#define LORAPLEX_SERVER_REQUESTS_ADAPTER_OPERATIONS_H_

#include <cstdint>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "common/fair_pool.h"
#include "loraplex/v1/adapters.pb.h"
#include "server/ops/queue_limit.h"
#include "server/requests/gated_call.h"

namespace loraplex {

// Fills `adapter` with what `tenant` may know of an id.
void Describe(const AdapterStatus& status, const Tenant& tenant, v1::Adapter& adapter);

// Runs the calls that list or change adapters, for either front. Each Run() queues its work for a
// worker thread, which fills `response` and then calls `done`. Thread-safe, and no method blocks.
class AdapterOperations {
 public:
  // Run() calls this once with the outcome, perhaps before it returns. The arguments of Run() must
  // stay valid until then.
  using Done = absl::AnyInvocable<void(const absl::Status&)>;

  // A change is made even if its client has left, since that client could not know how far the
  // change had got.
  void Run(const GatedCall& call, const v1::LoadAdapterRequest& request,
           v1::LoadAdapterResponse& response, Done done);
  void Run(const GatedCall& call, const v1::UnloadAdapterRequest& request,
           v1::UnloadAdapterResponse& response, Done done);
  void Run(const GatedCall& call, const v1::PinAdapterRequest& request,
           v1::PinAdapterResponse& response, Done done);
  void Run(const GatedCall& call, const v1::ListAdaptersRequest& request,
           v1::ListAdaptersResponse& response, Done done);

 private:
  static constexpr int32_t kMaxOpenCalls = 4096;

  template <typename Request, typename Response>
  void RunOn(FairPool& pool, const GatedCall& call, const Request& request, Response& response,
             Done done);

  // This limit is separate from that on prompts, so that adapters can still be changed on a server
  // that is flooded with prompts.
  QueueLimit queue_{kMaxOpenCalls, "calls to the Adapters service"};
  // These threads run the calls that may read an adapter's files.
  FairPool readers_{2, WorkerPool::Priority::kBackground};
  // This thread runs the other calls, so that they never wait behind a load.
  FairPool clerk_{1};
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_ADAPTER_OPERATIONS_H_
