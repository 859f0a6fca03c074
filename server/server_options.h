#ifndef LORAPLEX_SERVER_SERVER_OPTIONS_H_
#define LORAPLEX_SERVER_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/ops/address.h"
#include "server/ops/front_limits.h"
#include "server/ops/tls.h"
#include "server/requests/support/served_model_options.h"

namespace loraplex {

// What the flags of `loraplex serve` ask of the server. Server::Listen() checks the values.
struct ServerOptions {
  // Where the gRPC front listens. In any of these addresses, port 0 picks a free port.
  Address grpc_address = {"--grpc_address", "127.0.0.1", 50051};
  // Whether gRPC takes a free port of its host if its own is in use.
  bool grpc_port_may_move = false;
  // Where the HTTP front serves the OpenAI API and the metrics. Without an address it is off.
  std::optional<Address> http_address;
  // An optional plaintext gRPC port that has only the health service.
  std::optional<Address> probe_address;
  // An optional plaintext HTTP port that has only the metrics. There they name adapters to anyone.
  std::optional<Address> metrics_address;
  // The URL of the collector that traces go to. Without one, nothing is traced.
  std::string otlp_endpoint;
  ServedModelOptions model;
  // The manifest: a file of adapter ids, paths, pins and settings, which is read again when it
  // changes. The path is empty if there is none.
  std::filesystem::path adapter_manifest;
  // The folder that keeps uploads, which replicas may share. If the path is empty, an upload lasts
  // as long as the process.
  std::filesystem::path upload_dir;
  // The most that the files of one upload may have together.
  int64_t max_upload_bytes = int64_t{4} << 30;
  // The absolute folder of each adapter that --lora_modules names. If one does not load, the server
  // stops before it is ready.
  std::map<std::string, std::filesystem::path> named_adapters;
  // Sequences beyond this many wait for a running one to end.
  int32_t max_running_sequences = INT32_MAX;
  bool cache_prefixes = true;
  // Whether different tenants share cached prefixes, and so can tell what others sent.
  bool share_prefix_cache = false;
  // The size of the MemoryBudget, which open requests and undelivered answers share.
  int64_t request_memory_bytes = int64_t{1} << 30;
  // A client that reads nothing of its answer for this long, or whose upload stalls, loses its
  // call.
  absl::Duration unread_timeout = absl::Seconds(30);
  // The origins whose web pages may use the HTTP API. "*" stands for all.
  std::vector<std::string> allowed_origins;
  // The most connections that may be open, counted for each front on its own.
  int32_t max_connections = kDefaultMaxConnections;
  TlsFiles tls;
  // The files of keys. Any path may be empty. Access describes what each kind of key allows.
  std::filesystem::path api_keys_file;
  std::filesystem::path admin_keys_file;
  std::filesystem::path tenants_file;
  // API keys that count beside those of the file.
  std::vector<std::string> api_keys;
  // The two periods of a shutdown, which Server::Shutdown() describes.
  absl::Duration shutdown_delay = absl::ZeroDuration();
  absl::Duration shutdown_grace = absl::Seconds(30);
  // A step that takes longer than this fails liveness and readiness until it ends. Zero sets no
  // limit.
  absl::Duration stuck_step_timeout = absl::Minutes(5);
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_OPTIONS_H_
