#ifndef LORAPLEX_BACKENDS_MODELS_DESCRIPTION_H_
#define LORAPLEX_BACKENDS_MODELS_DESCRIPTION_H_

// A ModelDescription says all that Loraplex knows of a model before it reads a weight: which
// modules there are, how they are wired, and what files call them. It is plain data, with sizes
// before sharding. A file in families/ fills it in from config.json, and everything else only reads
// it.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backends/kernels/records.h"
#include "backends/models/module_names.h"
#include "backends/models/slices.h"

namespace loraplex {

// A LinearSpec is one matrix product: some rows of a stored module, and usually all of them. A
// module that holds q, k and v in one weight appears in three specs.
struct LinearSpec {
  std::string module;
  // These are the sizes of the whole module.
  int64_t outputs = 0;
  int64_t inputs = 0;
  bool bias = false;
  ModuleRole role = ModuleRole::kProjection;
  Range rows = {0, outputs};

  // Returns a block of the product's matrix. `own_rows` count from the first of `rows`.
  MatrixSlice Slice(Range own_rows, Range columns) const {
    return {module,  outputs, inputs, {rows.begin + own_rows.begin, rows.begin + own_rows.end},
            columns, role};
  }
  MatrixSlice Whole() const { return Slice({0, rows.size()}, {0, inputs}); }
};

// A NormSpec is an RMSNorm over runs of `width` values.
struct NormSpec {
  std::string module;
  int64_t width = 0;
  float epsilon = 0;
  // The norm multiplies by this plus its stored weight.
  float weight_offset = 0;
};

// A RotarySpec says what a token's position does to its queries and keys.
struct RotarySpec {
  // Each turns one pair of a head's leading elements, in radians per position. With none, the layer
  // does not rotate.
  std::vector<float> frequencies;
  // This multiplies the sines and cosines.
  float amplitude = 1;
  // The scaling is meant for contexts up to this length.
  int32_t max_positions = 0;
  // A sequence of more than `short_context` tokens uses `long_frequencies` at all its positions.
  int32_t short_context = 0;
  std::vector<float> long_frequencies;
  // Queries are multiplied by 1 + query_growth * log(1 + position / query_growth_period), where the
  // division rounds down.
  float query_growth = 0;
  int32_t query_growth_period = 1;

  bool operator==(const RotarySpec&) const = default;
};

// An AttentionSpec is causal grouped-query attention. Its three inputs all have a bias, or none
// has.
struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  ScoreRule scores;
  RotarySpec rotary;
  LinearSpec queries;
  LinearSpec keys;
  LinearSpec values;
  LinearSpec output;
  // These two come together, before the rotation. Each is as wide as one head or as all of them.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
};

// An MlpSpec is down(activation(gate(x), up(x))).
struct MlpSpec {
  LinearSpec gate;
  LinearSpec up;
  LinearSpec down;
  Activation activation = Activation::kSwiGlu;

  int64_t width() const { return down.inputs; }
};

// A MoeSpec is a mixture of experts: a router sends each token to `top_k` of them.
struct MoeSpec {
  LinearSpec router;
  int64_t top_k = 0;
  // Whether a token's weights sum to one over its picked experts, and not over all.
  bool renormalize = true;
  // Expert i is `expert`, with its modules named inside `experts_module` + "." + i.
  std::string experts_module;
  MlpSpec expert;
  // Every token also goes through the shared expert, weighted by the sigmoid of its gate if it has
  // one.
  std::optional<MlpSpec> shared;
  std::optional<LinearSpec> shared_gate;

  int64_t experts() const { return router.outputs; }
  // Returns one expert, with its modules' full names.
  MlpSpec Expert(int64_t index) const;
};

// BranchNorms are the norms around a branch, which is an attention or a feed-forward part. The
// branch adds after(layer(before(x))) to the residual stream x. At least one of the two is there.
struct BranchNorms {
  std::optional<NormSpec> before;
  std::optional<NormSpec> after;
};

// A BlockSpec is one layer of the model: its two branches, in the order in which they run.
struct BlockSpec {
  BranchNorms attention_norms;
  AttentionSpec attention;
  BranchNorms feed_forward_norms;
  std::variant<MlpSpec, MoeSpec> feed_forward;
};

// A VocabularySpec holds the two ends of a model.
struct VocabularySpec {
  LinearSpec embedding;
  LinearSpec head;
  // Whether the head's weight is the embedding's. A checkpoint that stores another one overrules
  // it.
  bool tied = false;
  float embedding_scale = 1;
  float logits_scale = 1;
  // If this is above zero, a scaled logit z becomes logits_softcap * tanh(z / logits_softcap).
  float logits_softcap = 0;

  int64_t tokens() const { return embedding.outputs; }
};

// TrainerHabits are what trainers have done differently on this family than on others.
struct TrainerHabits {
  // Whether Unsloth packed the columns of B expert by expert, before it recorded their order.
  bool unsloth_groups_by_expert = false;
  // PEFT before 0.18 left this factor off whatever an adapter did to the embedding.
  float embedding_scale_missed_by_old_peft = 1;
};

struct ModelDescription {
  std::string architecture;
  // This is spelled as config.json spells it, and may be empty.
  std::string dtype;
  int32_t max_positions = 0;
  std::vector<int32_t> eos_token_ids;
  ModuleNames names;
  TrainerHabits habits;

  VocabularySpec vocabulary;
  std::vector<BlockSpec> blocks;
  NormSpec final_norm;
  // This multiplies the output of every attention and feed-forward part.
  float residual_scale = 1;

  // Returns the width of the residual stream.
  int64_t hidden() const { return vocabulary.embedding.inputs; }
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_DESCRIPTION_H_
