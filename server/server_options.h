#ifndef LORAPLEX_SERVER_SERVER_OPTIONS_H_
#define LORAPLEX_SERVER_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "engine/adapters/adapter_store.h"
#include "engine/executor.h"

namespace loraplex {

// Of a gRPC message or an HTTP body.
inline constexpr int kMaxRequestBytes = 16 << 20;

// PEM files. With none, the fronts speak plaintext.
struct TlsFiles {
  std::filesystem::path certificate;
  std::filesystem::path private_key;
  // If given, a client needs a certificate that one of these has signed.
  std::filesystem::path client_ca;
};

struct ServerOptions {
  // HOST:PORT. Port 0 picks a free one.
  std::string grpc_address = "127.0.0.1:50051";
  // The same, for the OpenAI API and the metrics. Empty: off.
  std::string http_address;
  // The same, for plaintext gRPC with only the health service. Empty: off.
  std::string probe_address;
  // The same, for plaintext HTTP with only the metrics, which name adapters to anyone. Empty: off.
  std::string metrics_address;
  // What GetModelInfo reports as the model.
  std::string model_name;
  // What HTTP requests call the base model. Empty: `model_name`.
  std::string served_model_name;
  // Holds a folder for each adapter. Empty: only the base model is served.
  std::filesystem::path adapter_dir;
  // Loaded adapters that no request uses are evicted to stay under this.
  int64_t adapter_cache_bytes = int64_t{4} << 30;
  // A device can use only adapters that are loaded. So where its own room for them is larger than
  // `adapter_cache_bytes`, the budget grows to that room, but not beyond this.
  int64_t most_adapter_cache_bytes = 0;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // A file of ids, paths, pins and settings, read again when it changes. May be empty.
  std::filesystem::path adapter_manifest;
  // Gives the folder of an adapter's hub id, on several threads at once. Null: hub ids are refused.
  HubResolver resolve_hub_id;
  bool cache_prefixes = true;
  // Whether callers with different keys share cached prefixes, and so can tell what others sent.
  bool share_prefix_cache = false;
  // The size of the MemoryBudget.
  int64_t request_memory_bytes = int64_t{1} << 30;
  // A client that takes nothing of its answer for so long loses its call.
  absl::Duration unread_timeout = absl::Seconds(30);
  // The origins whose web pages may use the HTTP API. "*" stands for all.
  std::vector<std::string> allowed_origins;
  // Prompts accepted and not yet finished. A call that would exceed it gets RESOURCE_EXHAUSTED.
  int32_t max_queued_prompts = 4096;
  // Of each front.
  int32_t max_connections = 1024;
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
