// The sizes and settings of each layer, before sharding. Plain data, filled in from config.json.

#ifndef LORAPLEX_BACKENDS_LAYERS_SPECS_H_
#define LORAPLEX_BACKENDS_LAYERS_SPECS_H_

#include <cstdint>
#include <vector>

namespace loraplex {

// What all layers of a model have in common.
struct StreamSpec {
  int64_t hidden = 0;
  float norm_epsilon = 0;
  // Multiplies what attention and the MLP add to the residual stream.
  float residual_scale = 1;
};

struct VocabularySpec {
  int64_t tokens = 0;
  // Whether the head's weight is the embedding's.
  bool tied = false;
  float embedding_scale = 1;
  float logits_scale = 1;
};

struct RotarySpec {
  // Radians per position, for each pair of a head's elements.
  std::vector<float> frequencies;
  // Multiplies the sines and cosines.
  float amplitude = 1;
};

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 0;
  // 0: a query sees every earlier position.
  int64_t window = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
};

struct MlpSpec {
  int64_t width = 0;
  bool bias = false;
};

struct MoeSpec {
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t width = 0;
  // Whether a token's weights sum to one over its picked experts, or over all.
  bool renormalize = true;
  // Of the expert that every token uses, behind a sigmoid gate. 0: there is none.
  int64_t shared_width = 0;
};

// How a mixture of experts is spread over ranks.
enum class ExpertPlacement {
  kSliced,    // Every rank holds a slice of each expert.
  kWhole,     // A rank holds whole experts, and sees all tokens.
  kAllToAll,  // A rank holds whole experts, and routes a share of the tokens to them.
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_SPECS_H_
