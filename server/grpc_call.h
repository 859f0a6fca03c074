#ifndef LORAPLEX_SERVER_GRPC_CALL_H_
#define LORAPLEX_SERVER_GRPC_CALL_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/core.h"

namespace loraplex {

// What the gRPC services know of their listener.
struct GrpcFront {
  Core& core;
  bool on_loopback = false;
};

// A reactor that holds its ClientCall, and deletes itself once the call is over. gRPC runs no
// reaction before the handler returns.
template <typename Reactor>
class GrpcCall : public Reactor {
 public:
  GrpcCall(const GrpcFront& front, Method method, grpc::CallbackServerContext& context)
      : call_(front.core, method,
              {Header(context, "authorization"), Header(context, kIdHeader), front.on_loopback}) {
    // A client does not retry a call that has had initial metadata.
    context.AddTrailingMetadata(kIdHeader, call_.id());
  }

  ClientCall& call() { return call_; }

  // Writes the status. The reactor may be gone once this returns.
  void Conclude(const absl::Status& status) {
    // Clients drop a status whose header is over 8 KiB, and escaping can triple the message.
    constexpr size_t kMaxMessageBytes = 2000;
    call_.Record(status);
    this->Finish({static_cast<grpc::StatusCode>(status.code()),
                  std::string(status.message().substr(0, kMaxMessageBytes))});
  }

  void OnCancel() final { call_.Cancel(); }
  void OnDone() final { delete this; }

 private:
  static constexpr char kIdHeader[] = "x-request-id";

  static std::string_view Header(const grpc::CallbackServerContext& context, const char* name) {
    const auto found = context.client_metadata().find(name);
    if (found == context.client_metadata().end()) return "";
    return {found->second.data(), found->second.size()};
  }

  ClientCall call_;
};

using UnaryCall = GrpcCall<grpc::ServerUnaryReactor>;

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_CALL_H_
