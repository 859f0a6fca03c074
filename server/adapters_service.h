#ifndef LORAPLEX_SERVER_ADAPTERS_SERVICE_H_
#define LORAPLEX_SERVER_ADAPTERS_SERVICE_H_

#include <mutex>

#include "absl/status/statusor.h"
#include "engine/adapter_registry.h"
#include "engine/worker_pool.h"
#include "loraplex/v1/adapters.grpc.pb.h"
#include "server/queue_limit.h"

namespace loraplex {

// The Adapters service on gRPC's callback API. Its handlers only hand work on. Thread-safe.
class AdaptersService final : public v1::Adapters::CallbackService {
 public:
  // Before this, calls get UNAVAILABLE. `registry` must outlive every call.
  void Open(AdapterRegistry& registry);

  // Refuses the calls that have not begun their work with `reason`.
  void Close(const absl::Status& reason);

  grpc::ServerUnaryReactor* LoadAdapter(grpc::CallbackServerContext* context,
                                        const v1::LoadAdapterRequest* request,
                                        v1::LoadAdapterResponse* response) override;
  grpc::ServerUnaryReactor* UnloadAdapter(grpc::CallbackServerContext* context,
                                          const v1::UnloadAdapterRequest* request,
                                          v1::UnloadAdapterResponse* response) override;
  grpc::ServerUnaryReactor* PinAdapter(grpc::CallbackServerContext* context,
                                       const v1::PinAdapterRequest* request,
                                       v1::PinAdapterResponse* response) override;
  grpc::ServerUnaryReactor* ListAdapters(grpc::CallbackServerContext* context,
                                         const v1::ListAdaptersRequest* request,
                                         v1::ListAdaptersResponse* response) override;

 private:
  static constexpr int32_t kMaxOpenCalls = 4096;

  absl::StatusOr<AdapterRegistry*> registry();

  template <typename Request, typename Response>
  grpc::ServerUnaryReactor* AnswerOn(WorkerPool& pool, grpc::CallbackServerContext* context,
                                     const Request* request, Response* response);

  std::mutex mutex_;
  absl::StatusOr<AdapterRegistry*> registry_ = absl::UnavailableError("the model is still loading");
  // Apart from the prompts' queue, so that a flooded server can still be changed.
  QueueLimit queue_{kMaxOpenCalls, "calls to the Adapters service"};
  WorkerPool readers_{2, WorkerPool::Priority::kBackground};
  // For what reads no adapter, so that it waits for no load.
  WorkerPool clerk_{1};
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_ADAPTERS_SERVICE_H_
