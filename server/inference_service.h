#ifndef LORAPLEX_SERVER_INFERENCE_SERVICE_H_
#define LORAPLEX_SERVER_INFERENCE_SERVICE_H_

#include <memory>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "loraplex/v1/inference.grpc.pb.h"

namespace loraplex {

class Generation;
struct ServedModel;

// The Inference service on gRPC's callback API. Its handlers only hand work on. Thread-safe.
class InferenceService final : public v1::Inference::CallbackService {
 public:
  // Before this, calls get UNAVAILABLE. `model` must outlive every call.
  void Open(ServedModel& model);

  // Ends the open calls with `reason`, and refuses new ones with it.
  void Close(const absl::Status& reason);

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
  template <typename Reactor>
  class GenerationReactor;
  class UnaryReactor;
  class StreamReactor;

  absl::StatusOr<ServedModel*> model();

  template <typename Request, typename Response>
  grpc::ServerUnaryReactor* AnswerOnInputWorker(grpc::CallbackServerContext* context,
                                                const Request* request, Response* response);

  std::mutex mutex_;
  absl::StatusOr<ServedModel*> model_ = absl::UnavailableError("the model is still loading");
  absl::flat_hash_set<std::shared_ptr<Generation>> generations_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_INFERENCE_SERVICE_H_
