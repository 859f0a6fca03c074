#ifndef LORAPLEX_ENGINE_ADAPTERS_ADAPTER_MIX_H_
#define LORAPLEX_ENGINE_ADAPTERS_ADAPTER_MIX_H_

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_version.h"
#include "engine/executor.h"

namespace loraplex {

struct WeightedAdapter {
  AdapterRef version;
  float weight = 1;

  auto operator<=>(const WeightedAdapter& other) const {
    return std::pair(version->handle, weight) <=> std::pair(other.version->handle, other.weight);
  }
  bool operator==(const WeightedAdapter&) const = default;
};

// The adapters whose weighted changes a sequence sums. None is the base model, and one of weight 1
// is that adapter as it is.
using AdapterMix = std::vector<WeightedAdapter>;

// Orders `parts` by digest, so that the order in which a client names them changes no bit.
// INVALID_ARGUMENT for a kind that has no sum; RESOURCE_EXHAUSTED if the device cannot hold them.
absl::StatusOr<AdapterMix> MakeMix(AdapterMix parts, const ModelInfo& model);

// Empty for the base model, an adapter's own digest, or else a digest of digests and weights.
std::string MixDigest(const AdapterMix& mix);

// The tokens that the mix's rows may read and yield.
int32_t VocabSize(const AdapterMix& mix, const ModelInfo& model);

// The first position at which the mix applies: 0, or where an activated LoRA is last invoked.
// INT32_MAX for an activated LoRA that the prompt does not invoke.
int32_t ActivationStart(const AdapterMix& mix, std::span<const int32_t> prompt);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_MIX_H_
