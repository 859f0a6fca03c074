#ifndef LORAPLEX_BACKENDS_MODELS_FAMILIES_DEEPSEEK_H_
#define LORAPLEX_BACKENDS_MODELS_FAMILIES_DEEPSEEK_H_

// These are the parts of DeepSeek V3 that other families borrow.

#include "backends/models/families/llama_parts.h"

namespace loraplex {

LatentAttentionSpec DeepseekAttention(const LayerParts& layer);

// Returns whether `first_k_dense_replace` leaves the layer without experts.
bool IsAmongFirstDense(const LayerParts& layer);

// Returns an MLP for a `dense` layer. Any other gets a mixture with a sigmoid router that picks
// from groups, and shared experts that have no gate.
FeedForwardSpec DeepseekFeedForward(const LayerParts& layer, bool dense);

// Notes the trainers' habits, and makes towers of the layers after the last, which draft tokens.
void AmendDeepseek(const ConfigFields& fields, ModelDescription& model);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_FAMILIES_DEEPSEEK_H_
