#ifndef LORAPLEX_SERVER_ADAPTERS_SERVICE_H_
#define LORAPLEX_SERVER_ADAPTERS_SERVICE_H_

#include "loraplex/v1/adapters.grpc.pb.h"
#include "server/adapter_operations.h"
#include "server/grpc_call.h"

namespace loraplex {

// The Adapters service on gRPC's callback API. Its handlers only hand work on. Thread-safe.
class AdaptersService final : public v1::Adapters::CallbackService {
 public:
  AdaptersService(GrpcFront front, AdapterOperations& operations)
      : front_(front), operations_(operations) {}

  grpc::ServerUnaryReactor* LoadAdapter(grpc::CallbackServerContext* context,
                                        const v1::LoadAdapterRequest* request,
                                        v1::LoadAdapterResponse* response) override {
    return Run({"LoadAdapter", Method::Kind::kChangeAdapters}, *context, *request, *response);
  }

  grpc::ServerUnaryReactor* UnloadAdapter(grpc::CallbackServerContext* context,
                                          const v1::UnloadAdapterRequest* request,
                                          v1::UnloadAdapterResponse* response) override {
    return Run({"UnloadAdapter", Method::Kind::kChangeAdapters}, *context, *request, *response);
  }

  grpc::ServerUnaryReactor* PinAdapter(grpc::CallbackServerContext* context,
                                       const v1::PinAdapterRequest* request,
                                       v1::PinAdapterResponse* response) override {
    return Run({"PinAdapter", Method::Kind::kChangeAdapters}, *context, *request, *response);
  }

  grpc::ServerUnaryReactor* ListAdapters(grpc::CallbackServerContext* context,
                                         const v1::ListAdaptersRequest* request,
                                         v1::ListAdaptersResponse* response) override {
    return Run({"ListAdapters"}, *context, *request, *response);
  }

 private:
  template <typename Request, typename Response>
  UnaryCall* Run(Method method, grpc::CallbackServerContext& context, const Request& request,
                 Response& response) {
    auto* reactor = new UnaryCall(front_, method, context);
    operations_.Run(reactor->call(), request, response,
                    [reactor](const absl::Status& status) { reactor->Conclude(status); });
    return reactor;
  }

  const GrpcFront front_;
  AdapterOperations& operations_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_ADAPTERS_SERVICE_H_
