#ifndef LORAPLEX_SERVER_GRPC_STATUS_H_
#define LORAPLEX_SERVER_GRPC_STATUS_H_

#include <string>

#include "absl/status/status.h"
#include "grpcpp/support/status.h"

namespace loraplex {

inline grpc::Status ToGrpc(const absl::Status& status) {
  // Clients drop a status whose header is over 8 KiB, and escaping can triple the message.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessageBytes))};
}

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_STATUS_H_
