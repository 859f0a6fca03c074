#ifndef LORAPLEX_BACKENDS_CHECKPOINT_HUB_RESOLVE_MODEL_H_
#define LORAPLEX_BACKENDS_CHECKPOINT_HUB_RESOLVE_MODEL_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// Which of a model's files the caller will read. Each value includes the ones before it.
enum class ModelFiles {
  kConfigOnly,  // config.json
  kNoWeights,   // the generation config, the tokenizer's files and the chat template
  kAll,         // the safetensors weights
};

// Returns the folder that holds `model`: `model` itself if it is a folder, or else the snapshot of
// the hub repository of that name in the Hugging Face cache, after downloading what is missing. If
// the hub cannot be reached, a cached snapshot is used. Reads the HF_* environment variables,
// blocks while it downloads and shows progress on stderr. Several processes may share the cache,
// and a download that a signal ends is resumed by the next call.
//
// NOT_FOUND for a missing folder or an unknown model, PERMISSION_DENIED for a gated one,
// UNAVAILABLE if the hub is needed and cannot be reached, DATA_LOSS for a download that fails
// verification.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model, ModelFiles needed);

// The same for a PEFT adapter, as an absolute path. `hub_id` is never taken for a local folder, so
// a client may supply it. Thread-safe.
absl::StatusOr<std::filesystem::path> ResolveHubAdapter(const std::string& hub_id);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_CHECKPOINT_HUB_RESOLVE_MODEL_H_
