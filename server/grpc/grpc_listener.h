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

// A gRPC port that serves the given services, and the standard health and reflection services. The
// health service reports liveness under the name "liveness". It reports readiness under "",
// "readiness" and the name of each service. Thread-safe.
class GrpcListener {
 public:
  struct Options {
    Address address;
    // The services, each with its full name. They must outlive the listener.
    std::vector<std::pair<std::string, grpc::Service*>> services;
    // The listener asks for the latest certificates at each handshake, so this must outlive it. If
    // the pointer is null, or holds null, the port speaks plaintext.
    const Watched<const Certificates>* certificates = nullptr;
    int32_t max_connections = kDefaultMaxConnections;
    // The memory for messages that are still arriving. Once that is full, gRPC ends calls and
    // refuses connections.
    int64_t buffer_bytes = int64_t{256} << 20;
  };

  // Opens the port. The listener reports live and not ready until Report() is called.
  static absl::StatusOr<std::unique_ptr<GrpcListener>> Start(const Options& options);

  // Opens the plaintext port of --probe_address, and logs where it listens. Returns null if there
  // is no address.
  static absl::StatusOr<std::unique_ptr<GrpcListener>> StartForProbes(
      const std::optional<Address>& address);

  // Tells clients to go away, and cancels the calls that are still open a second later.
  ~GrpcListener();

  // Returns HOST:PORT. If port 0 was asked for, this has the port that was picked.
  const std::string& address() const { return address_; }

  // Sets what the health service answers from now on.
  void Report(Health health);

  // Shuts down without leaving time to flush. Use it if calls are still arriving at the end of a
  // drain. A call that arrives during gRPC's shutdown gets CANCELLED, whereas one that finds the
  // connection lost gets UNAVAILABLE, which clients retry. So the shutdown should be as short as
  // possible. Only the destructor may be called afterwards.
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
