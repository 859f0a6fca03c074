#ifndef LORAPLEX_SERVER_SERVER_OPTIONS_H_
#define LORAPLEX_SERVER_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <string>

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
  // Prompts accepted and not yet finished. A call that would exceed it gets RESOURCE_EXHAUSTED.
  int32_t max_queued_prompts = 4096;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_SERVER_OPTIONS_H_
