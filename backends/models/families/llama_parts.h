#ifndef LORAPLEX_BACKENDS_MODELS_FAMILIES_LLAMA_PARTS_H_
#define LORAPLEX_BACKENDS_MODELS_FAMILIES_LLAMA_PARTS_H_

// Most families are Llama with a few differences. These are Llama's parts, under Llama's names and
// sized by the fields that transformers' configs have in common. A family's file takes them and
// changes what differs.

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/config_fields.h"
#include "backends/models/description.h"

namespace loraplex {

// These limits keep a hostile config from overflowing a size, or from taking much memory to
// describe.
inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxHeads = 4096;
// This one holds for a head whose rows a RowPattern lists.
inline constexpr int64_t kMaxPatternedHeadDim = 1024;

// A Field is one key of an object in a config.
struct Field {
  ConfigFields holder;
  std::string key;
};

// MixtureKeys are the fields that size a mixture of experts.
struct MixtureKeys {
  std::string width;
  // Where this field is absent, `num_local_experts` takes its place.
  std::string count = "num_experts";
  std::string top_k = "num_experts_per_tok";
};

// Returns the norm as it is in a family that stores each weight less one.
NormSpec FromOne(NormSpec norm);

// Returns the cap that a field gives scores or logits, or 0.
float Softcap(const ConfigFields& fields, const std::string& key);

// Returns a model without blocks: Llama's embedding, final norm, head and names.
ModelDescription LlamaEnds(const ConfigFields& fields);

// LayerParts makes the parts of one layer. Its methods take module names from within the layer.
class LayerParts {
 public:
  // `fields` must outlive it.
  LayerParts(const ConfigFields& fields, int64_t index);

  const ConfigFields& fields() const { return fields_; }
  int64_t index() const { return index_; }
  int64_t hidden() const { return hidden_; }

  // Without a width, the norm is over the residual stream.
  NormSpec Norm(std::string_view module) const { return Norm(module, hidden_); }
  NormSpec Norm(std::string_view module, int64_t width) const;
  // Returns products that read the residual stream and share one stored module, in the order of its
  // rows.
  std::vector<LinearSpec> Fused(std::string_view module,
                                std::initializer_list<int64_t> outputs) const;
  // Returns the same for a module that has `repeats` times those runs of rows, one after another.
  std::vector<LinearSpec> Interleaved(std::string_view module, int64_t repeats,
                                      std::initializer_list<int64_t> runs, bool bias = false) const;

  // Returns full attention with no rotation, and with a bias on all four projections or on none.
  AttentionSpec UnrotatedAttention(bool bias) const;
  // Returns the same for a layer whose heads are sized by fields of its own.
  AttentionSpec UnrotatedAttention(bool bias, const Field& kv_heads_field,
                                   const Field& head_dim_field) const;
  // Returns full attention with the rotation that the config gives all layers.
  AttentionSpec Attention(bool bias) const;

  // Returns an MLP with Llama's name and width, or with others.
  MlpSpec Mlp(bool bias = false) const;
  MlpSpec Mlp(std::string_view module, int64_t width, bool bias = false) const;
  // Returns an MLP whose gate and up projection are one module, with the gate's rows first.
  MlpSpec FusedMlp(std::string_view gate_up, std::string_view down, int64_t width) const;
  // Returns a mixture without a shared expert.
  MoeSpec Mixture(const MixtureKeys& keys) const;

  // Returns a block with a norm before each branch.
  BlockSpec PreNormBlock(MixerSpec mixer, FeedForwardSpec feed_forward) const;

  // Returns this layer's entry in a list of strings such as `layer_types`, or "" if it has none.
  std::string EntryIn(const std::string& key) const;
  // Returns whether `layer_types` gives this layer a window, or `otherwise` if there is no such
  // list.
  bool Slides(bool otherwise) const;
  // Returns `sliding_window` if the layer `slides`. Null and 0 both switch the window off.
  int64_t Window(bool slides) const { return slides ? fields_.Count("sliding_window", 0, 0) : 0; }

  // Returns the canonical name of a module of this layer.
  std::string Name(std::string_view module) const;

 private:
  Activation ReadActivation() const;

  const ConfigFields& fields_;
  int64_t index_;
  int64_t hidden_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_FAMILIES_LLAMA_PARTS_H_
