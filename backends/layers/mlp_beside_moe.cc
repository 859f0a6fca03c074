#include "backends/layers/mlp_beside_moe.h"

#include "backends/layers/row_pieces.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<MlpBesideMoe> MlpBesideMoe::Load(Loader& loader, Group& group,
                                                const MlpBesideMoeSpec& spec,
                                                ExpertPlacement placement) {
  MlpBesideMoe layer;
  ASSIGN_OR_RETURN(layer.before_mlp_, RmsNorm::Load(loader, spec.before_mlp));
  ASSIGN_OR_RETURN(layer.mlp_, Mlp::Load(loader, group, spec.mlp, {}));
  ASSIGN_OR_RETURN(layer.after_mlp_, RmsNorm::Load(loader, spec.after_mlp));
  ASSIGN_OR_RETURN(layer.before_router_, RmsNorm::Load(loader, spec.before_router));
  layer.router_input_scale_ = spec.router_input_scale;
  ASSIGN_OR_RETURN(layer.before_experts_, RmsNorm::Load(loader, spec.before_experts));
  ASSIGN_OR_RETURN(layer.moe_, Moe::Load(loader, group, spec.moe, placement, /*scale=*/1));
  ASSIGN_OR_RETURN(layer.after_experts_, RmsNorm::Load(loader, spec.after_experts));
  return layer;
}

absl::Status MlpBesideMoe::AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                                 ExpertUse* use) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor for_mlp = pass.scratch.Take(x.sizes());
  const at::Tensor for_router = pass.scratch.Take(x.sizes());
  const at::Tensor for_experts = pass.scratch.Take(x.sizes());
  const at::Tensor part = pass.scratch.Take(x.sizes());
  before_mlp_.Forward(pass, x, for_mlp);
  before_router_.Forward(pass, x, for_router);
  ScaleRows(for_router, router_input_scale_);
  before_experts_.Forward(pass, x, for_experts);
  const auto add_part = [&](const RmsNorm& norm) {
    norm.Forward(pass, part, part);
    pass.kernels.SumPairs(part, /*accumulate=*/true, hidden);
  };
  RETURN_IF_ERROR(mlp_.Forward(pass, for_mlp, {}, part));
  add_part(after_mlp_);
  ZeroRows(part);
  RETURN_IF_ERROR(moe_.AddTo(pass, {for_experts, for_router}, part, use));
  add_part(after_experts_);
  return absl::OkStatus();
}

}  // namespace loraplex
