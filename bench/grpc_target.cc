#include "bench/grpc_target.h"

#include <chrono>
#include <cstdint>
#include <list>
#include <utility>

#include "bench/connection.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

v1::GenerateRequest ToMessage(const Request& request) {
  v1::GenerateRequest message;
  v1::Prompt& prompt = *message.add_prompts();
  prompt.mutable_token_ids()->Assign(request.prompt.begin(), request.prompt.end());
  prompt.set_adapter_id(request.adapter);
  v1::Sampling& sampling = *prompt.mutable_sampling();
  sampling.set_max_tokens(request.output_tokens);
  sampling.set_temperature(0);
  sampling.set_ignore_eos(true);
  return message;
}

// One run of requests on a completion queue. A call has one operation pending, tagged with itself.
class ClosedLoop {
 public:
  ClosedLoop(const Connection& connection, std::span<const Request> requests)
      : connection_(connection), requests_(requests), timings_(requests.size()) {}

  absl::StatusOr<std::vector<RequestTiming>> Run(int concurrency) && {
    while (true) {
      while (failure_.ok() && started_ < requests_.size() && std::ssize(calls_) < concurrency) {
        Start();
      }
      if (calls_.empty()) break;
      void* tag = nullptr;
      bool ok = false;
      queue_.Next(&tag, &ok);
      Advance(*static_cast<Call*>(tag), ok);
    }
    queue_.Shutdown();
    RETURN_IF_ERROR(failure_);
    return std::move(timings_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Call {
    std::list<Call>::iterator place;
    RequestTiming* timing = nullptr;
    bool finishing = false;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateStreamResponse>> reader;
    // Empty until the first read.
    v1::GenerateStreamResponse response;
    grpc::Status status;
  };

  double Now() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void Start() {
    const v1::GenerateRequest message = ToMessage(requests_[started_]);
    Call& call = calls_.emplace_front();
    call.place = calls_.begin();
    call.timing = &timings_[started_++];
    call.timing->sent = Now();
    call.reader = connection_.stub().AsyncGenerateStream(&call.context, message, &queue_, &call);
  }

  void Advance(Call& call, bool ok) {
    if (call.finishing) {
      Finish(call);
    } else if (ok) {
      std::vector<double>& arrivals = call.timing->tokens;
      for (const v1::Output& output : call.response.outputs()) {
        arrivals.insert(arrivals.end(), output.token_ids_size(), Now());
      }
      call.reader->Read(&call.response, &call);
    } else {
      call.finishing = true;
      call.reader->Finish(&call.status, &call);
    }
  }

  void Finish(Call& call) {
    if (failure_.ok() && !call.status.ok()) {
      failure_ = connection_.Outcome(call.status);
      for (Call& other : calls_) other.context.TryCancel();
    }
    calls_.erase(call.place);
  }

  const Connection& connection_;
  const std::span<const Request> requests_;
  const Clock::time_point start_ = Clock::now();
  std::vector<RequestTiming> timings_;
  grpc::CompletionQueue queue_;
  std::list<Call> calls_;
  size_t started_ = 0;
  absl::Status failure_;
};

class GrpcTarget final : public LoadTarget {
 public:
  explicit GrpcTarget(std::string address) : connection_(std::move(address)) {}

  absl::StatusOr<ServerFacts> Describe() override {
    grpc::ClientContext context;
    v1::GetModelInfoResponse info;
    RETURN_IF_ERROR(connection_.Outcome(connection_.stub().GetModelInfo(&context, {}, &info)));
    return ServerFacts{
        .model = info.model(),
        .dtype = info.dtype(),
        .backend = info.backend(),
        .vocab_size = info.vocab_size(),
        .max_context_tokens = info.max_context_tokens(),
        .weight_bytes = info.weight_bytes(),
        .kv_cache_bytes = info.kv_cache_bytes(),
        .loaded_adapter_bytes = info.stats().loaded_adapter_bytes(),
        .preemptions = info.stats().preemptions(),
        .adapter_loads = info.stats().adapter_loads(),
        .cached_tokens = info.stats().cached_tokens(),
    };
  }

  absl::StatusOr<std::vector<RequestTiming>> Run(std::span<const Request> requests,
                                                 int concurrency) override {
    return ClosedLoop(connection_, requests).Run(concurrency);
  }

 private:
  Connection connection_;
};

}  // namespace

std::unique_ptr<LoadTarget> NewGrpcTarget(std::string address) {
  return std::make_unique<GrpcTarget>(std::move(address));
}

}  // namespace loraplex
