#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_SERVED_MODEL_OPTIONS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_SERVED_MODEL_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "engine/adapters/adapter_store.h"
#include "engine/executor.h"

namespace loraplex {

// The options that a ServedModel is built from: its names, its adapters and the size of its queue.
struct ServedModelOptions {
  // The name that GetModelInfo reports for the model.
  std::string model_name;
  // The name by which HTTP requests ask for the base model. If it is empty, they use `model_name`.
  std::string served_model_name;
  // The folder that holds a subfolder for each adapter. If the path is empty, only the base model
  // is served.
  std::filesystem::path adapter_dir;
  // The memory budget for loaded adapters. Those that no request uses are evicted to stay under it.
  int64_t adapter_cache_bytes = int64_t{4} << 30;
  // A device can use only adapters that are loaded in host memory. So if the device has more room
  // for adapters than `adapter_cache_bytes`, the budget grows to match that room, but not beyond
  // this size.
  int64_t most_adapter_cache_bytes = 0;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // Returns the folder of an adapter that is named by its hub id. Several threads may call it at
  // once. If it is null, hub ids are refused.
  HubResolver resolve_hub_id;
  // The most prompts that may be accepted and not yet finished. A call that would exceed the limit
  // gets RESOURCE_EXHAUSTED.
  int32_t max_queued_prompts = 4096;
  // The memory budget for compiled grammars.
  int64_t grammar_cache_bytes = int64_t{256} << 20;
  // If this is set, the context is no longer than this, even if the model and the KV cache allow
  // it.
  std::optional<int32_t> max_model_len;

  const std::string& ServedName() const {
    return served_model_name.empty() ? model_name : served_model_name;
  }
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_SERVED_MODEL_OPTIONS_H_
