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

// An AdapterMix lists the adapters whose weighted changes a sequence sums. An empty mix is the base
// model, and a single part of weight 1 is that adapter as it is.
using AdapterMix = std::vector<WeightedAdapter>;

// Orders `parts` by digest, so that the order in which a client names them changes no bit. Returns
// INVALID_ARGUMENT for a kind of adapter that cannot be summed, and RESOURCE_EXHAUSTED if the
// device cannot hold them together.
absl::StatusOr<AdapterMix> MakeMix(AdapterMix parts, const ModelInfo& model);

// Returns nothing for the base model, and an adapter's own digest for that adapter as it is. Any
// other mix gets a digest of its parts' digests and weights.
std::string MixDigest(const AdapterMix& mix);

// Returns how many token ids the mix's rows may read and yield.
int32_t VocabSize(const AdapterMix& mix, const ModelInfo& model);

// Returns the first position at which the mix applies. That is 0, except for an activated LoRA: it
// applies from where the prompt last invokes it, or from INT32_MAX if the prompt never does.
int32_t ActivationStart(const AdapterMix& mix, std::span<const int32_t> prompt);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_ADAPTER_MIX_H_
