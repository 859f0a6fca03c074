#ifndef LORAPLEX_SERVER_REQUESTS_ADAPTER_OPERATIONS_H_
#define LORAPLEX_SERVER_REQUESTS_ADAPTER_OPERATIONS_H_

#include <cstdint>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "common/worker_pool.h"
#include "loraplex/v1/adapters.pb.h"
#include "server/ops/queue_limit.h"
#include "server/requests/gated_call.h"

namespace loraplex {

// Lists and changes adapters for either front. Thread-safe, and no method blocks.
class AdapterOperations {
 public:
  // Called once, perhaps before Run() returns. Run()'s arguments must last until then.
  using Done = absl::AnyInvocable<void(const absl::Status&)>;

  // A change whose client has left is still made: the client cannot know how far it had got.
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
  void RunOn(WorkerPool& pool, const GatedCall& call, const Request& request, Response& response,
             Done done);

  // Apart from the prompts' queue, so that a flooded server can still be changed.
  QueueLimit queue_{kMaxOpenCalls, "calls to the Adapters service"};
  WorkerPool readers_{2, WorkerPool::Priority::kBackground};
  // For what reads no adapter, so that it waits for no load.
  WorkerPool clerk_{1};
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_ADAPTER_OPERATIONS_H_
