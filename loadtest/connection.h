#ifndef LORAPLEX_LOADTEST_CONNECTION_H_
#define LORAPLEX_LOADTEST_CONNECTION_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/channel.h"
#include "loadtest/client_credentials.h"
#include "loraplex/v1/inference.grpc.pb.h"
#include "utf8_validity.h"

namespace loraplex {

// Checks a string before it goes into a message. Protobuf would send invalid UTF-8 as it is, and
// the server could then say only that it cannot parse the request.
inline absl::Status CheckUtf8(std::string_view text, std::string_view name) {
  if (utf8_range::IsStructurallyValid(text)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " is not UTF-8"));
}

// A client's channel to the server at HOST:PORT. It connects on first use.
class Connection {
 public:
  explicit Connection(std::string address, const ClientCredentials& credentials = {});

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  v1::Inference::Stub& stub() const { return *stub_; }

  // Converts a call's status into one whose message tells a user the code and the server's address.
  absl::Status Outcome(const grpc::Status& status) const {
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    return {code, absl::StrCat(absl::StatusCodeToString(code), " from ", address_, ": ",
                               status.error_message())};
  }

 private:
  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_CONNECTION_H_
