#ifndef LORAPLEX_BACKENDS_HUB_RESOLVE_MODEL_H_
#define LORAPLEX_BACKENDS_HUB_RESOLVE_MODEL_H_

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// ModelFiles says which of a model's files the caller will read. Each value includes the ones
// before it.
enum class ModelFiles {
  kConfigOnly,  // config.json
  kNoWeights,   // the generation config, the tokenizer's files and the chat template
  kAll,         // the safetensors weights
};

// A ModelCheck says whether the model in a folder can be served, from the files that come before
// its weights.
using ModelCheck = std::function<absl::Status(const std::filesystem::path&)>;

// Returns the folder that holds `model`: `model` itself if it is a folder, or else the snapshot of
// the hub repository "org/name" or "org/name@revision" in the Hugging Face cache, after downloading
// what is missing. No weights are downloaded unless `check` passes. If the hub cannot be reached, a
// cached snapshot of that revision is used. Reads the HF_* environment variables, blocks while it
// downloads and shows progress on stderr. Several processes may share the cache, and a download
// that a signal ends is resumed by the next call.
//
// The error is NOT_FOUND for a missing folder or an unknown model or revision, PERMISSION_DENIED
// for a gated one, UNAVAILABLE if the hub is needed and cannot be reached, DATA_LOSS for a download
// that fails verification.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model, ModelFiles needed,
                                                   const ModelCheck& check = nullptr);

// Does the same for a PEFT adapter, as an absolute path. `hub_id` is never taken for a local
// folder, so a client may supply it. Thread-safe.
//
// `revision` is a manifest's, and may be empty. It is used if `hub_id` has none, and it looks like
// a commit or the hub knows it. Without `allow_stale`, a hub that cannot be reached is an error
// even if the cache has an earlier snapshot.
absl::StatusOr<std::filesystem::path> ResolveHubAdapter(const std::string& hub_id,
                                                        const std::string& revision,
                                                        bool allow_stale);

// Returns the folder of `model` if it is one, or if its weights are in the cache. Never uses the
// network.
std::optional<std::filesystem::path> FindModelAtHand(std::string_view model);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_HUB_RESOLVE_MODEL_H_
