#ifndef LORAPLEX_SERVER_GRPC_INFERENCE_SERVICE_H_
#define LORAPLEX_SERVER_GRPC_INFERENCE_SERVICE_H_

#include "loraplex/v1/inference.grpc.pb.h"
#include "server/grpc/grpc_call.h"

namespace loraplex {

using RawInferenceService = v1::Inference::WithRawCallbackMethod_Generate<
    v1::Inference::WithRawCallbackMethod_GenerateStream<
        v1::Inference::WithRawCallbackMethod_GetModelInfo<
            v1::Inference::WithRawCallbackMethod_Tokenize<
                v1::Inference::WithRawCallbackMethod_Detokenize<
                    v1::Inference::WithRawCallbackMethod_Classify<
                        v1::Inference::WithRawCallbackMethod_Embed<v1::Inference::Service>>>>>>>;

// Implements the Inference service on gRPC's callback API. A handler passes slow work to the
// model's workers, so it never blocks a thread of gRPC. Thread-safe.
class InferenceService final : public RawInferenceService {
 public:
  explicit InferenceService(GrpcFront front) : front_(front) {}

  grpc::ServerUnaryReactor* Generate(grpc::CallbackServerContext* context,
                                     const grpc::ByteBuffer* request,
                                     grpc::ByteBuffer* response) override;
  grpc::ServerWriteReactor<grpc::ByteBuffer>* GenerateStream(
      grpc::CallbackServerContext* context, const grpc::ByteBuffer* request) override;
  grpc::ServerUnaryReactor* Classify(grpc::CallbackServerContext* context,
                                     const grpc::ByteBuffer* request,
                                     grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* Embed(grpc::CallbackServerContext* context,
                                  const grpc::ByteBuffer* request,
                                  grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* GetModelInfo(grpc::CallbackServerContext* context,
                                         const grpc::ByteBuffer* request,
                                         grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context,
                                     const grpc::ByteBuffer* request,
                                     grpc::ByteBuffer* response) override;
  grpc::ServerUnaryReactor* Detokenize(grpc::CallbackServerContext* context,
                                       const grpc::ByteBuffer* request,
                                       grpc::ByteBuffer* response) override;

 private:
  const GrpcFront front_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_INFERENCE_SERVICE_H_
