#include "loadtest/grpc_target.h"

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <utility>

#include "common/status_macros.h"
#include "google/protobuf/util/json_util.h"
#include "loadtest/connection.h"

namespace loraplex {
namespace {

// How many events a Wait takes after its time is up.
constexpr int kMaxLateEvents = 256;

gpr_timespec In(double seconds) {
  const auto micros = static_cast<int64_t>(1e6 * std::max(seconds, 0.0));
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_micros(micros, GPR_TIMESPAN));
}

absl::StatusOr<v1::GenerateRequest> ToMessage(const Request& request) {
  if (!request.extra_body.empty()) return Invalid("a trace's extra_body needs --url");
  RETURN_IF_ERROR(CheckUtf8(request.adapter, "an adapter's id"));
  v1::GenerateRequest message;
  v1::Prompt& prompt = *message.add_prompts();
  if (!request.messages.empty()) {
    const std::string fields = absl::StrCat(R"({"messages":)", request.messages, "}");
    RETURN_IF_ERROR(WithContext(google::protobuf::util::JsonStringToMessage(fields, &prompt),
                                "these messages need --url"));
  }
  prompt.mutable_token_ids()->Assign(request.token_ids.begin(), request.token_ids.end());
  prompt.set_text(request.text);
  prompt.set_adapter_id(request.adapter);
  v1::Sampling& sampling = *prompt.mutable_sampling();
  sampling.set_max_tokens(request.output_tokens);
  sampling.set_temperature(0);
  sampling.set_ignore_eos(true);
  return message;
}

// A call has one operation pending on the completion queue, tagged with itself.
class GrpcTarget final : public LoadTarget {
 public:
  GrpcTarget(std::string address, const ClientCredentials& credentials, double timeout_seconds,
             bool allow_speculation)
      : address_(address),
        credentials_(credentials),
        connection_(std::move(address), credentials),
        timeout_seconds_(timeout_seconds),
        allow_speculation_(allow_speculation) {}

  ~GrpcTarget() override {
    for (Call& call : calls_) call.context.TryCancel();
    void* tag = nullptr;
    bool ok = false;
    while (!calls_.empty() && queue_.Next(&tag, &ok)) Advance(*static_cast<Call*>(tag), ok, 0);
    queue_.Shutdown();
  }

  absl::StatusOr<ServerFacts> Describe() override {
    grpc::ClientContext context;
    context.set_deadline(In(std::max(timeout_seconds_, kMinDescribeSeconds)));
    v1::GetModelInfoResponse info;
    RETURN_IF_ERROR(connection_.Outcome(connection_.stub().GetModelInfo(&context, {}, &info)));
    ServerFacts facts{
        .address = address_,
        .model = info.model(),
        .dtype = info.dtype(),
        .backend = info.backend(),
        .vocab_size = info.vocab_size(),
        .max_context_tokens = info.max_context_tokens(),
        .weight_bytes = info.weight_bytes(),
        .kv_cache_bytes = info.kv_cache_bytes(),
        .loaded_adapter_bytes = info.stats().loaded_adapter_bytes(),
    };
    // A tenant's key may not be told what the whole server does.
    if (info.has_stats()) {
      facts.preemptions = info.stats().preemptions();
      facts.adapter_loads = info.stats().adapter_loads();
    }
    return facts;
  }

  void Send(int64_t id, const Request& request) override {
    const absl::StatusOr<v1::GenerateRequest> message = ToMessage(request);
    if (!message.ok()) {
      ended_.push_back(
          {.id = id, .ended = Now(), .error = message.status(), .error_kind = "not sent"});
      return;
    }
    Call& call = calls_.emplace_front();
    call.place = calls_.begin();
    call.outcome.id = id;
    call.context.set_deadline(In(timeout_seconds_));
    if (!allow_speculation_) call.context.AddMetadata("x-speculate", "off");
    call.reader = ConnectionOf(request.api_key)
                      .stub()
                      .AsyncGenerateStream(&call.context, *message, &queue_, &call);
  }

  std::vector<Outcome> Wait(double until) override {
    const gpr_timespec deadline = In(until - Now());
    void* tag = nullptr;
    bool ok = false;
    for (int late = 0; ended_.empty() && late < kMaxLateEvents;) {
      if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) break;
      const double now = Now();
      Advance(*static_cast<Call*>(tag), ok, now);
      late += now >= until;
    }
    return std::exchange(ended_, {});
  }

 private:
  struct Call {
    std::list<Call>::iterator place;
    Outcome outcome;
    bool finishing = false;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateStreamResponse>> reader;
    // Empty until the first read.
    v1::GenerateStreamResponse response;
    grpc::Status status;
  };

  const Connection& ConnectionOf(const std::string& api_key) {
    if (api_key.empty()) return connection_;
    if (const auto found = by_key_.find(api_key); found != by_key_.end()) return found->second;
    ClientCredentials credentials = credentials_;
    credentials.api_key = api_key;
    return by_key_.try_emplace(api_key, address_, credentials).first->second;
  }

  void Advance(Call& call, bool ok, double now) {
    Outcome& outcome = call.outcome;
    if (call.finishing) {
      outcome.ended = now;
      outcome.error = connection_.Outcome(call.status);
      if (!outcome.error.ok()) outcome.error_kind = absl::StatusCodeToString(outcome.error.code());
      outcome.refused = absl::IsResourceExhausted(outcome.error);
      ended_.push_back(std::move(outcome));
      calls_.erase(call.place);
    } else if (ok) {
      for (const v1::Output& output : call.response.outputs()) {
        outcome.tokens.insert(outcome.tokens.end(), output.token_ids_size(), now);
        if (!output.has_usage()) continue;
        outcome.prompt_tokens = output.usage().prompt_tokens();
        outcome.cached_tokens = output.usage().cached_tokens();
      }
      call.reader->Read(&call.response, &call);
    } else {
      call.finishing = true;
      call.reader->Finish(&call.status, &call);
    }
  }

  const std::string address_;
  const ClientCredentials credentials_;
  const Connection connection_;
  std::map<std::string, Connection> by_key_;
  const double timeout_seconds_;
  const bool allow_speculation_;
  grpc::CompletionQueue queue_;
  std::list<Call> calls_;
  std::vector<Outcome> ended_;
};

}  // namespace

std::unique_ptr<LoadTarget> NewGrpcTarget(std::string address, const ClientCredentials& credentials,
                                          double timeout_seconds, bool allow_speculation) {
  return std::make_unique<GrpcTarget>(std::move(address), credentials, timeout_seconds,
                                      allow_speculation);
}

}  // namespace loraplex
