#ifndef LORAPLEX_SERVER_SERVER_OPTIONS_H_
#define LORAPLEX_SERVER_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/ops/address.h"
#include "server/ops/front_limits.h"
#include "server/ops/tls.h"
#include "server/requests/support/served_model_options.h"

namespace loraplex {

struct ServerOptions {
  // HOST:PORT. Port 0 picks a free one.
  Address grpc_address = {"--grpc_address", "127.0.0.1", 50051};
  // The same, for the OpenAI API and the metrics. Empty: off.
  std::optional<Address> http_address;
  // The same, for plaintext gRPC with only the health service. Empty: off.
  std::optional<Address> probe_address;
  // The same, for plaintext HTTP with only the metrics, which name adapters to anyone. Empty: off.
  std::optional<Address> metrics_address;
  ServedModelOptions model;
  // A file of ids, paths, pins and settings, read again when it changes. May be empty.
  std::filesystem::path adapter_manifest;
  bool cache_prefixes = true;
  // Whether callers with different keys share cached prefixes, and so can tell what others sent.
  bool share_prefix_cache = false;
  // The size of the MemoryBudget.
  int64_t request_memory_bytes = int64_t{1} << 30;
  // A client that takes nothing of its answer for so long loses its call.
  absl::Duration unread_timeout = absl::Seconds(30);
  // The origins whose web pages may use the HTTP API. "*" stands for all.
  std::vector<std::string> allowed_origins;
  // Of each front.
  int32_t max_connections = kDefaultMaxConnections;
  TlsFiles tls;
  // Either may be empty. See Access.
  std::filesystem::path api_keys_file;
  std::filesystem::path admin_keys_file;
  // See Server::Shutdown().
  absl::Duration shutdown_delay = absl::ZeroDuration();
  absl::Duration shutdown_grace = absl::Seconds(30);
  // A step that takes longer fails liveness and readiness until it ends. Zero: none does.
  absl::Duration stuck_step_timeout = absl::Minutes(5);
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_OPTIONS_H_
