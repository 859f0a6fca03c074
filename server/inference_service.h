#ifndef LORAPLEX_SERVER_INFERENCE_SERVICE_H_
#define LORAPLEX_SERVER_INFERENCE_SERVICE_H_

#include "loraplex/v1/inference.grpc.pb.h"
#include "server/grpc_call.h"

namespace loraplex {

// The Inference service on gRPC's callback API. Its handlers only hand work on. Thread-safe.
class InferenceService final : public v1::Inference::CallbackService {
 public:
  explicit InferenceService(GrpcFront front) : front_(front) {}

  grpc::ServerUnaryReactor* Generate(grpc::CallbackServerContext* context,
                                     const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override;
  grpc::ServerWriteReactor<v1::GenerateStreamResponse>* GenerateStream(
      grpc::CallbackServerContext* context, const v1::GenerateRequest* request) override;
  grpc::ServerUnaryReactor* GetModelInfo(grpc::CallbackServerContext* context,
                                         const v1::GetModelInfoRequest* request,
                                         v1::GetModelInfoResponse* response) override;
  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context,
                                     const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override;
  grpc::ServerUnaryReactor* Detokenize(grpc::CallbackServerContext* context,
                                       const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override;

 private:
  const GrpcFront front_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_INFERENCE_SERVICE_H_
