#ifndef LORAPLEX_BACKENDS_LAYERS_GATED_DELTA_H_
#define LORAPLEX_BACKENDS_LAYERS_GATED_DELTA_H_

#include "backends/layers/column_linear.h"
#include "backends/layers/rms_norm.h"
#include "backends/layers/row_linear.h"

namespace loraplex {

// GatedDelta is a recurrent mixer: a short convolution and then the gated delta rule. It is split
// by key head, and a rank holds the states of its own heads only.
class GatedDelta {
 public:
  // `group` must outlive the layer, and have no more ranks than there are key heads.
  static absl::StatusOr<GatedDelta> Load(Loader& loader, Group& group, const DeltaRuleSpec& spec);

  const DeltaShape& shape() const { return shape_; }

  // Goes on from the plan's states and writes its new ones, and writes the layer's output for `x`
  // as RowLinear::Forward does.
  absl::Status Forward(const Pass& pass, const StepPlan& plan, const StateCache& cache,
                       const at::Tensor& x, const Epilogue& epilogue, const at::Tensor& out) const;

 private:
  DeltaShape shape_;
  ColumnLinear qkv_;
  ColumnLinear gates_;
  ColumnLinear controls_;
  at::Tensor taps_;
  DeltaWeights weights_;
  RmsNorm norm_;
  RowLinear output_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_GATED_DELTA_H_
