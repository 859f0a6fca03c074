#ifndef LORAPLEX_SERVER_GRPC_GRPC_CALL_H_
#define LORAPLEX_SERVER_GRPC_GRPC_CALL_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "common/status_macros.h"
#include "google/protobuf/message.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"
#include "server/grpc/unread_calls.h"
#include "server/ops/retry_time.h"
#include "server/requests/gated_call.h"

// The services take their messages from gRPC as raw bytes and parse them here. That way nothing is
// parsed for a caller who lacks a key, or before the memory for the parsed message has been
// charged.

namespace loraplex {

// What every call of the gRPC services needs: the gate, the watch on clients that do not read, and
// whether the listener is on a loopback address.
struct GrpcFront {
  CallGate& gate;
  UnreadCalls& unread;
  bool on_loopback = false;
};

// Parses `wire` into `request` if `call` may run, and otherwise returns the call's refusal. It
// frees gRPC's copy of the bytes in either case.
absl::Status ParseRequest(const GatedCall& call, const grpc::ByteBuffer& wire,
                          google::protobuf::Message& request);

// Serializes `message`, replacing the content of `wire`.
absl::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& wire);

// The base of each call's reactor, which is the object to which gRPC reports the call's events. A
// handler creates it with `new` and returns it to gRPC, which reports no event before the handler
// has returned. The reactor holds the GatedCall, and deletes itself once the call is over.
template <typename Reactor>
class GrpcCall : public Reactor {
 public:
  GrpcCall(const GrpcFront& front, Method method, grpc::CallbackServerContext& context)
      : unread_(front.unread),
        context_(context),
        handle_(context.c_call()),
        call_(front.gate, method,
              {Header(context, "authorization"), Header(context, kIdHeader), front.on_loopback,
               Header(context, "traceparent"), Header(context, "tracestate"),
               Header(context, "x-speculate")}) {
    // The id goes in the trailers, because a client does not retry a call after it has received
    // initial metadata.
    context.AddTrailingMetadata(kIdHeader, call_.id());
  }

  GatedCall& call() { return call_; }

  void OnCancel() final { call_.Cancel(); }
  void OnDone() final {
    StopWatching();
    delete this;
  }

 protected:
  // Call Watch() before a write and StopWatching() after it. The call is cancelled if the client
  // does not take the bytes in time.
  void Watch(size_t bytes) { unread_.Watch(handle_, bytes); }
  void StopWatching() { unread_.Forget(handle_); }

  // Records the call and ends it with `status`. `bytes` is the size of the response that goes with
  // the status, if any. The reactor may be gone once this returns.
  void WriteStatus(const absl::Status& status, size_t bytes = 0) {
    // Clients drop a status whose header is over 8 KiB, and escaping can triple the message.
    constexpr size_t kMaxMessageBytes = 2000;
    call_.Record(status);
    if (const auto milliseconds = RetryTimeOf(status, absl::Milliseconds(1))) {
      context_.AddTrailingMetadata("grpc-retry-pushback-ms", *milliseconds);
    }
    Watch(bytes);
    this->Finish({static_cast<grpc::StatusCode>(status.code()),
                  std::string(status.message().substr(0, kMaxMessageBytes))});
  }

 private:
  static constexpr char kIdHeader[] = "x-request-id";

  static std::string_view Header(const grpc::CallbackServerContext& context, const char* name) {
    const auto found = context.client_metadata().find(name);
    if (found == context.client_metadata().end()) return "";
    return {found->second.data(), found->second.size()};
  }

  UnreadCalls& unread_;
  grpc::CallbackServerContext& context_;
  grpc_call* const handle_;
  GatedCall call_;
};

// The reactor of a call with a single response. It owns both the request and the response.
template <typename Request, typename Response>
class UnaryCall : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(const GrpcFront& front, Method method, grpc::CallbackServerContext& context,
            grpc::ByteBuffer& wire)
      : GrpcCall(front, method, context), kind_(method.kind), wire_(wire) {}

  // Fills request(). If it fails, the handler must pass the error to Conclude().
  absl::Status Parse(const grpc::ByteBuffer& wire) { return ParseRequest(call(), wire, request_); }

  const Request& request() const { return request_; }
  Response& response() { return response_; }

  // Ends the call with `status`, and sends response() if that status is OK. The reactor may be gone
  // once this returns.
  void Conclude(absl::Status status) {
    if (status.ok()) status = SerializeResponse();
    WriteStatus(status, wire_.Length());
  }

 private:
  absl::Status SerializeResponse() {
    const Response response = std::move(response_);
    // Only a read is charged here. The outputs of a Generate call have been charged already, and a
    // change that was made must be reported even if memory is short.
    if (kind_ == Method::Kind::kRead) {
      RETURN_IF_ERROR(call().memory().Add(response.ByteSizeLong(), MemoryCharge::Kind::kGrowth));
    }
    return Serialize(response, wire_);
  }

  const Method::Kind kind_;
  grpc::ByteBuffer& wire_;
  Request request_;
  Response response_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_GRPC_CALL_H_
