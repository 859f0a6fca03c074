#ifndef LORAPLEX_BACKENDS_LAYERS_ATTENTION_H_
#define LORAPLEX_BACKENDS_LAYERS_ATTENTION_H_

#include <optional>

#include "backends/layers/column_linear.h"
#include "backends/layers/query_key_norms.h"
#include "backends/layers/row_linear.h"

namespace loraplex {

// Attention is grouped-query attention, split by query head. A rank holds every KV head that its
// queries read, so head counts need not divide evenly, and ranks that share a KV head each hold it.
class Attention {
 public:
  // A Context says where a step's rows stand in their sequences, and where this layer's KV is.
  struct Context {
    const StepPlan& plan;
    const Rotation& rotation;
    const KvCache& cache;
  };

  // `group` must outlive the layer, and have no more ranks than there are heads.
  static absl::StatusOr<Attention> Load(Loader& loader, Group& group, const AttentionSpec& spec);

  const HeadShape& shape() const { return shape_; }

  // Stores the KV of the plan's rows, unless it is another layer's, and writes the attention of `x`
  // as RowLinear::Forward does.
  absl::Status Forward(const Pass& pass, const Context& context, const at::Tensor& x,
                       const Epilogue& epilogue, const at::Tensor& out) const;

 private:
  ScoreRule scores_;
  HeadShape shape_;
  // This counts the columns of the layer's own keys, and as many of its values. It may be 0.
  int64_t key_width_ = 0;
  ColumnLinear qkv_;
  std::optional<QueryKeyNorms> norms_;
  std::optional<RmsNorm> value_norm_;
  at::Tensor sinks_;
  std::optional<ColumnLinear> gate_;
  RowLinear output_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ATTENTION_H_
