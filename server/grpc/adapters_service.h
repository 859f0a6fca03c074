#ifndef LORAPLEX_SERVER_GRPC_ADAPTERS_SERVICE_H_
#define LORAPLEX_SERVER_GRPC_ADAPTERS_SERVICE_H_

#include "loraplex/v1/adapters.grpc.pb.h"
#include "server/grpc/grpc_call.h"
#include "server/grpc/upload_call.h"
#include "server/requests/adapter_operations.h"
#include "server/uploads/upload_operations.h"

namespace loraplex {

using RawAdaptersService = v1::Adapters::WithRawCallbackMethod_LoadAdapter<
    v1::Adapters::WithRawCallbackMethod_UnloadAdapter<
        v1::Adapters::WithRawCallbackMethod_PinAdapter<
            v1::Adapters::WithRawCallbackMethod_ListAdapters<
                v1::Adapters::WithRawCallbackMethod_UploadAdapter<
                    v1::Adapters::WithRawCallbackMethod_DeleteAdapter<v1::Adapters::Service>>>>>>;

// Implements the Adapters service on gRPC's callback API. A handler only parses its request and
// passes it to AdapterOperations or UploadOperations, so it never blocks a thread of gRPC.
// Thread-safe.
class AdaptersService final : public RawAdaptersService {
 public:
  AdaptersService(GrpcFront front, AdapterOperations& operations, UploadOperations& uploads)
      : front_(front), operations_(operations), uploads_(uploads) {}

  grpc::ServerUnaryReactor* LoadAdapter(grpc::CallbackServerContext* context,
                                        const grpc::ByteBuffer* request,
                                        grpc::ByteBuffer* response) override {
    return Run<v1::LoadAdapterRequest, v1::LoadAdapterResponse>(
        operations_, {"LoadAdapter", Method::Kind::kChangeAdapters}, *context, *request, *response);
  }

  grpc::ServerUnaryReactor* UnloadAdapter(grpc::CallbackServerContext* context,
                                          const grpc::ByteBuffer* request,
                                          grpc::ByteBuffer* response) override {
    return Run<v1::UnloadAdapterRequest, v1::UnloadAdapterResponse>(
        operations_, {"UnloadAdapter", Method::Kind::kChangeAdapters}, *context, *request,
        *response);
  }

  grpc::ServerUnaryReactor* PinAdapter(grpc::CallbackServerContext* context,
                                       const grpc::ByteBuffer* request,
                                       grpc::ByteBuffer* response) override {
    return Run<v1::PinAdapterRequest, v1::PinAdapterResponse>(
        operations_, {"PinAdapter", Method::Kind::kChangeAdapters}, *context, *request, *response);
  }

  grpc::ServerUnaryReactor* ListAdapters(grpc::CallbackServerContext* context,
                                         const grpc::ByteBuffer* request,
                                         grpc::ByteBuffer* response) override {
    return Run<v1::ListAdaptersRequest, v1::ListAdaptersResponse>(operations_, {"ListAdapters"},
                                                                  *context, *request, *response);
  }

  grpc::ServerReadReactor<grpc::ByteBuffer>* UploadAdapter(grpc::CallbackServerContext* context,
                                                           grpc::ByteBuffer* response) override {
    return StartUploadCall(front_, uploads_, *context, *response);
  }

  grpc::ServerUnaryReactor* DeleteAdapter(grpc::CallbackServerContext* context,
                                          const grpc::ByteBuffer* request,
                                          grpc::ByteBuffer* response) override {
    return Run<v1::DeleteAdapterRequest, v1::DeleteAdapterResponse>(
        uploads_, {"DeleteAdapter", Method::Kind::kUpload}, *context, *request, *response);
  }

 private:
  template <typename Request, typename Response, typename Operations>
  grpc::ServerUnaryReactor* Run(Operations& operations, Method method,
                                grpc::CallbackServerContext& context,
                                const grpc::ByteBuffer& request, grpc::ByteBuffer& response) {
    auto* reactor = new UnaryCall<Request, Response>(front_, method, context, response);
    const auto conclude = [reactor](const absl::Status& status) { reactor->Conclude(status); };
    if (const absl::Status parsed = reactor->Parse(request); parsed.ok()) {
      operations.Run(reactor->call(), reactor->request(), reactor->response(), conclude);
    } else {
      conclude(parsed);
    }
    return reactor;
  }

  const GrpcFront front_;
  AdapterOperations& operations_;
  UploadOperations& uploads_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_ADAPTERS_SERVICE_H_
