#ifndef LORAPLEX_SERVER_SERVER_OPTIONS_H_
#define LORAPLEX_SERVER_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "engine/executor.h"

namespace loraplex {

struct ServerOptions {
  // HOST:PORT. Port 0 picks a free one.
  std::string grpc_address = "127.0.0.1:50051";
  // What GetModelInfo reports as the model.
  std::string model_name;
  // Holds a folder for each adapter. Empty: only the base model is served.
  std::filesystem::path adapter_dir;
  // Loaded adapters that no request uses are evicted to stay under this.
  int64_t adapter_cache_bytes = int64_t{4} << 30;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // A file of ids, paths, pins and settings, read again when it changes. May be empty.
  std::filesystem::path adapter_manifest;
  // Gives the folder of an adapter's hub id, on several threads at once. Null: hub ids are refused.
  std::function<absl::StatusOr<std::filesystem::path>(const std::string&)> resolve_hub_id;
  bool cache_prefixes = true;
  // Prompts accepted and not yet finished. A call that would exceed it gets RESOURCE_EXHAUSTED.
  int32_t max_queued_prompts = 4096;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_OPTIONS_H_
