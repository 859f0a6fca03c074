#ifndef LORAPLEX_BENCH_CONNECTION_H_
#define LORAPLEX_BENCH_CONNECTION_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel.h"
#include "loraplex/v1/inference.grpc.pb.h"

namespace loraplex {

// A client's plaintext channel to the server at HOST:PORT. It connects on first use.
class Connection {
 public:
  explicit Connection(std::string address) : address_(std::move(address)) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    // gRPC would send even a loopback call to $http_proxy, which is set for downloads.
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    stub_ = v1::Inference::NewStub(
        grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments));
  }

  v1::Inference::Stub& stub() const { return *stub_; }

  // How a call ended, in words for a user.
  absl::Status Outcome(const grpc::Status& status) const {
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    return {code, absl::StrCat(absl::StatusCodeToString(code), " from ", address_, ": ",
                               status.error_message())};
  }

 private:
  std::string address_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BENCH_CONNECTION_H_
