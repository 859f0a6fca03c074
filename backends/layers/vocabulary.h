// The layers at the two ends of a model, both split by token.

#ifndef LORAPLEX_BACKENDS_LAYERS_VOCABULARY_H_
#define LORAPLEX_BACKENDS_LAYERS_VOCABULARY_H_

#include "absl/functional/function_ref.h"
#include "backends/layers/column_linear.h"
#include "backends/layers/specs.h"

namespace loraplex {

// A rank embeds the tokens that it holds, LoRA included, and the others' rows are zero.
class Embedding {
 public:
  // `group` must outlive the layer.
  static absl::StatusOr<Embedding> Load(Loader& loader, Group& group, const VocabularySpec& spec,
                                        int64_t hidden);

  absl::Status Forward(const Pass& pass, const at::Tensor& tokens, const at::Tensor& out) const;

 private:
  friend class Head;

  Group* group_ = nullptr;
  MatrixSlice slice_;
  float scale_ = 1;
  Projection table_;
};

// Is given the logits of a plan's head rows from number `first` on, as wide as their vocabulary.
// They last until it returns.
using LogitsSink = absl::FunctionRef<void(int64_t first, const at::Tensor& logits)>;

// Logits are gathered and every rank samples them alike, so each knows the next step's tokens.
class Head {
 public:
  // Has the embedding's group, and shares its weight in a tied model.
  static absl::StatusOr<Head> Load(Loader& loader, const Embedding& embedding,
                                   const VocabularySpec& spec);

  // Hands over the logits of all rows of `x`, in order.
  absl::Status Forward(const Pass& pass, const at::Tensor& x, LogitsSink sink) const;
  // Computes them at once. `out` is float32, and as wide as the pass's largest vocabulary.
  absl::Status Logits(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const;

 private:
  int64_t tokens_ = 0;
  float scale_ = 1;
  ColumnLinear logits_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_VOCABULARY_H_
