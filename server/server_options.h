#ifndef LORAPLEX_SERVER_SERVER_OPTIONS_H_
#define LORAPLEX_SERVER_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "engine/executor.h"

namespace loraplex {

class ChatTemplate;
class Tokenizer;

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
  std::function<absl::StatusOr<std::filesystem::path>(const std::string&)> resolve_hub_id;
  bool cache_prefixes = true;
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

// How the model's text becomes tokens.
struct ModelText {
  // Null: only token ids are served.
  std::shared_ptr<const Tokenizer> tokenizer;
  // Null if it has none. An error is what chat requests are told.
  absl::StatusOr<std::shared_ptr<const ChatTemplate>> chat_template = nullptr;
  // Names the special tokens for adapters' templates.
  std::filesystem::path folder;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_OPTIONS_H_
