#ifndef LORAPLEX_BACKENDS_LAYERS_MLP_BESIDE_MOE_H_
#define LORAPLEX_BACKENDS_LAYERS_MLP_BESIDE_MOE_H_

#include "backends/layers/moe.h"
#include "backends/layers/rms_norm.h"

namespace loraplex {

// An MlpBesideMoe is the sum of an MLP and a mixture of experts, each between norms of its own.
class MlpBesideMoe {
 public:
  // `group` must outlive the layer.
  static absl::StatusOr<MlpBesideMoe> Load(Loader& loader, Group& group,
                                           const MlpBesideMoeSpec& spec, ExpertPlacement placement);

  // Does as Moe::AddTo. `hidden` may be `x`.
  absl::Status AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                     ExpertUse* use) const;

 private:
  RmsNorm before_mlp_;
  Mlp mlp_;
  RmsNorm after_mlp_;
  RmsNorm before_router_;
  float router_input_scale_ = 1;
  RmsNorm before_experts_;
  Moe moe_;
  RmsNorm after_experts_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_MLP_BESIDE_MOE_H_
