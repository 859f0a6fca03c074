#ifndef LORAPLEX_BACKENDS_MODELS_FAMILIES_QWEN_H_
#define LORAPLEX_BACKENDS_MODELS_FAMILIES_QWEN_H_

#include "backends/models/families/llama_parts.h"

namespace loraplex {

// Returns Qwen's mixture of experts, or its MLP in a layer that the config keeps dense.
FeedForwardSpec QwenMixture(const LayerParts& layer, bool has_shared_expert);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_FAMILIES_QWEN_H_
