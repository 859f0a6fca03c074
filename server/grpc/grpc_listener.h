#ifndef LORAPLEX_SERVER_GRPC_GRPC_LISTENER_H_
#define LORAPLEX_SERVER_GRPC_GRPC_LISTENER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/ops/address.h"
#include "server/ops/front_limits.h"
#include "server/ops/health.h"
#include "server/ops/tls.h"
#include "server/ops/watched.h"

namespace grpc {
class Server;
class ServerCredentials;
class Service;
}  // namespace grpc

namespace loraplex {

// A gRPC port with the standard health and reflection services. Health answers for "liveness", and
// with readiness for "", "readiness" and the name of each service. Thread-safe.
class GrpcListener {
 public:
  struct Options {
    Address address;
    // By their full names. They must outlive the listener.
    std::vector<std::pair<std::string, grpc::Service*>> services;
    // Asked at each handshake, and must outlive the listener. Null, or holding null: plaintext.
    const Watched<const Certificates>* certificates = nullptr;
    int32_t max_connections = kDefaultMaxConnections;
    // For messages that are still arriving. At this size, gRPC ends calls and refuses connections.
    int64_t buffer_bytes = int64_t{256} << 20;
  };

  // Starts out live and not ready.
  static absl::StatusOr<std::unique_ptr<GrpcListener>> Start(const Options& options);

  // The plaintext port of --probe_address, which it logs. Null if `address` is empty.
  static absl::StatusOr<std::unique_ptr<GrpcListener>> StartForProbes(
      const std::optional<Address>& address);

  // Tells clients to go away, and cancels the calls that are still open a second later.
  ~GrpcListener();

  // HOST:PORT, with the port that was picked.
  const std::string& address() const { return address_; }

  void Report(Health health);

  // Shuts down with no time to flush, for when calls still arrive at the end. gRPC answers
  // CANCELLED to a call that meets its shutdown, so the shorter that is, the more of them see a
  // lost connection, which is UNAVAILABLE and is retried. Only the destructor may follow.
  void CutConnections();

 private:
  GrpcListener() = default;

  std::string address_;
  std::vector<std::string> readiness_names_ = {"", "readiness"};
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_GRPC_LISTENER_H_
