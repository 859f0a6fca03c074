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
#include "server/requests/gated_call.h"

// The services take their messages from gRPC as bytes. So nothing is parsed for a caller who has no
// key, or before the memory that it will take has been charged.

namespace loraplex {

// What the gRPC services know of their listener.
struct GrpcFront {
  CallGate& gate;
  UnreadCalls& unread;
  bool on_loopback = false;
};

// Parses the request of `call` if that may run, and frees gRPC's bytes in any case.
absl::Status ParseRequest(const GatedCall& call, const grpc::ByteBuffer& wire,
                          google::protobuf::Message& request);

// Replaces the content of `wire`.
absl::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& wire);

// A reactor that holds its GatedCall, and deletes itself once the call is over. gRPC runs no
// reaction before the handler returns.
template <typename Reactor>
class GrpcCall : public Reactor {
 public:
  GrpcCall(const GrpcFront& front, Method method, grpc::CallbackServerContext& context)
      : unread_(front.unread),
        handle_(context.c_call()),
        call_(front.gate, method,
              {Header(context, "authorization"), Header(context, kIdHeader), front.on_loopback}) {
    // A client does not retry a call that has had initial metadata.
    context.AddTrailingMetadata(kIdHeader, call_.id());
  }

  GatedCall& call() { return call_; }

  void OnCancel() final { call_.Cancel(); }
  void OnDone() final {
    StopWatching();
    delete this;
  }

 protected:
  // These go around a write, which the client must take in time.
  void Watch(size_t bytes) { unread_.Watch(handle_, bytes); }
  void StopWatching() { unread_.Forget(handle_); }

  // Writes the status, after a response of `bytes`. The reactor may be gone once this returns.
  void WriteStatus(const absl::Status& status, size_t bytes = 0) {
    // Clients drop a status whose header is over 8 KiB, and escaping can triple the message.
    constexpr size_t kMaxMessageBytes = 2000;
    call_.Record(status);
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
  grpc_call* const handle_;
  GatedCall call_;
};

// A call with one response, which holds both of its messages.
template <typename Request, typename Response>
class UnaryCall : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(const GrpcFront& front, Method method, grpc::CallbackServerContext& context,
            grpc::ByteBuffer& wire)
      : GrpcCall(front, method, context), kind_(method.kind), wire_(wire) {}

  // Fills request(). An error must be the answer.
  absl::Status Parse(const grpc::ByteBuffer& wire) { return ParseRequest(call(), wire, request_); }

  const Request& request() const { return request_; }
  Response& response() { return response_; }

  // Writes the status, with response() if it is OK. The reactor may be gone once this returns.
  void Conclude(absl::Status status) {
    if (status.ok()) status = SerializeResponse();
    WriteStatus(status, wire_.Length());
  }

 private:
  absl::Status SerializeResponse() {
    const Response response = std::move(response_);
    // A generation has charged its outputs, and a change that was made must be reported.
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
