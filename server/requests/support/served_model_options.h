#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_SERVED_MODEL_OPTIONS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_SERVED_MODEL_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "engine/adapters/adapter_store.h"
#include "engine/executor.h"

namespace loraplex {

// The options that a ServedModel is built from: its names, its adapters and the size of its queue.
struct ServedModelOptions {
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
  // Gives the folder of an adapter's hub id, on several threads at once. Null: hub ids are refused.
  HubResolver resolve_hub_id;
  // Prompts accepted and not yet finished. A call that would exceed it gets RESOURCE_EXHAUSTED.
  int32_t max_queued_prompts = 4096;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_SERVED_MODEL_OPTIONS_H_
