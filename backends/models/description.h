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
  // The product's outputs are what `pattern` takes of these rows.
  Range rows = {0, outputs};
  RowPattern pattern;
  // Some trainers adapt the product alone, as if it were a module with this name. It may be empty.
  std::string name_as_part;

  // Returns the number of the product's outputs.
  int64_t width() const { return pattern.CountIn(rows.size()); }
  // Returns a block of the product's matrix. `own` counts its outputs, and covers whole periods.
  MatrixSlice Slice(Range own, Range columns) const;
  MatrixSlice Whole() const { return Slice({0, width()}, {0, inputs}); }
};

// A ParameterSpec is one stored tensor that no product reads. Its canonical name is the tensor's.
struct ParameterSpec {
  std::string name;
  std::vector<int64_t> shape;
};

// A NormSpec is an RMSNorm over runs of `width` values.
struct NormSpec {
  // This is empty if the norm has no weight.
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
// has. Keys and values may be the same product.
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
  // This is one head wide, and needs the other two.
  std::optional<NormSpec> value_norm;
  // The sigmoid of this product multiplies the heads' results, before `output`.
  std::optional<LinearSpec> output_gate;
  // This constant has one more score for each head's softmax, whose value is zero.
  std::optional<ParameterSpec> sinks;
  // If this is set, the layer reads the KV of that earlier layer, which has the same heads and
  // window. It has no keys or values of its own, and their specs and norms count for nothing.
  std::optional<int64_t> kv_layer;
};

// A LatentAttentionSpec is causal attention whose cache holds, for each token, one latent and one
// rotary key that serve all heads. A head's key is the rotary key and then its own plain key. Its
// plain key and its value are linear in the latent.
struct LatentAttentionSpec {
  // A Bottleneck is a product and the norm of its outputs.
  struct Bottleneck {
    LinearSpec down;
    NormSpec norm;
  };

  int64_t heads = 0;
  int64_t rotary_dim = 0;
  int64_t plain_dim = 0;
  int64_t value_dim = 0;
  ScoreRule scores;
  RotarySpec rotary;
  // If this is there, `queries` reads its outputs.
  std::optional<Bottleneck> query_bottleneck;
  // This gives each head's rotary elements, in the order of a Rotation, and then its plain ones.
  LinearSpec queries;
  // This gives the rotary key, in the same order, and then the latent before its norm.
  LinearSpec compression;
  NormSpec latent_norm;
  // This reads the latent, and gives each head's plain key and then its value. It has no bias.
  LinearSpec expansion;
  LinearSpec output;

  int64_t latent() const { return expansion.inputs; }
};

// A DeltaRuleSpec is a recurrent layer: output(silu(gates) * norm(rule(convolution(q, k, v)))).
// Kernels::DeltaRule states the rule. No product has a bias.
struct DeltaRuleSpec {
  DeltaShape shape;
  // The pattern of each of these six repeats with every key head, or takes all.
  LinearSpec queries;
  LinearSpec keys;
  LinearSpec values;
  LinearSpec gates;
  LinearSpec strengths;
  LinearSpec steps;
  // These three are constants. The first is [channels, 1, taps], and the others are [value_heads].
  ParameterSpec convolution;
  ParameterSpec log_rates;
  ParameterSpec step_biases;
  // This is one value head wide.
  NormSpec norm;
  LinearSpec output;
};

// A mixer is the part of a layer through which a token learns of those before it.
using MixerSpec = std::variant<AttentionSpec, LatentAttentionSpec, DeltaRuleSpec>;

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
  RouteRule route;
  // These two are vectors, and mean what they do in RouteVectors.
  std::optional<ParameterSpec> choice_bias;
  std::optional<ParameterSpec> expert_scales;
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

// An MlpBesideMoeSpec is the sum of an MLP and a mixture, which read the same input. Each has a
// norm before it and after it, and the router has one of its own.
struct MlpBesideMoeSpec {
  NormSpec before_mlp;
  MlpSpec mlp;
  NormSpec after_mlp;
  NormSpec before_router;
  // This multiplies the router's input after that norm.
  float router_input_scale = 1;
  NormSpec before_experts;
  MoeSpec moe;
  NormSpec after_experts;
};

using FeedForwardSpec = std::variant<MlpSpec, MoeSpec, MlpBesideMoeSpec>;

// A LayerInputSpec is norm(output(gelu(gate(x)) * i)), where i is the token's input to this layer
// from the model's LayerEmbeddingSpec.
struct LayerInputSpec {
  LinearSpec gate;
  LinearSpec output;
  NormSpec norm;
  Activation activation = Activation::kGeGlu;
};

// BranchNorms are the norms around a branch, such as a mixer or a feed-forward part. The branch
// adds after(layer(before(x))) to the residual stream x. At least one of the two is there.
struct BranchNorms {
  std::optional<NormSpec> before;
  std::optional<NormSpec> after;
};

// A BlockSpec is one layer of the model: its branches, in the order in which they run.
struct BlockSpec {
  BranchNorms mixer_norms;
  MixerSpec mixer;
  BranchNorms feed_forward_norms;
  FeedForwardSpec feed_forward;
  // All layers have this third branch, or none has.
  std::optional<LayerInputSpec> layer_input;
  // This constant is one number, which multiplies the residual stream at the layer's end.
  std::optional<ParameterSpec> stream_scale;

  // Returns the mixer's rotation, or null if it is recurrent.
  const RotarySpec* rotary() const;
};

// A LayerEmbeddingSpec gives each token an input to every layer. With e its ordinary embedding,
// those are scale * (table_scale * table[token] + norm(projection_scale * projection(e))), side by
// side. The norm is as wide as one layer's input.
struct LayerEmbeddingSpec {
  LinearSpec table;
  float table_scale = 1;
  LinearSpec projection;
  float projection_scale = 1;
  NormSpec norm;
  float scale = 1;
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
  std::optional<LayerEmbeddingSpec> layer_embedding;
  std::vector<BlockSpec> blocks;
  NormSpec final_norm;
  // This multiplies the output of every mixer and feed-forward part.
  float residual_scale = 1;

  // Returns the width of the residual stream.
  int64_t hidden() const { return vocabulary.embedding.inputs; }
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_DESCRIPTION_H_
