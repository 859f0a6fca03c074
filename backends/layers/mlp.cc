#include "backends/layers/mlp.h"

#include <utility>

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Mlp> Mlp::Load(Loader& loader, Group& group, const MlpSpec& spec, Options options) {
  const auto load = [&](std::vector<ColumnLinear::Part> parts) {
    return ColumnLinear::Load(loader, group,
                              {.parts = std::move(parts), .full_weights = options.full_weights});
  };
  Mlp mlp;
  mlp.width_ = spec.width();
  mlp.own_width_ = Split(spec.width(), group.rank(), group.size()).size();
  mlp.activation_ = spec.activation;
  if (loader.checkpoint.StoredAlike(spec.gate.module, spec.up.module)) {
    ASSIGN_OR_RETURN(mlp.up_, load({{spec.gate}, {spec.up}}));
  } else {
    ASSIGN_OR_RETURN(mlp.gate_, load({{spec.gate}}));
    ASSIGN_OR_RETURN(mlp.up_, load({{spec.up}}));
  }
  ASSIGN_OR_RETURN(mlp.down_, RowLinear::Load(loader, group,
                                              {.spec = spec.down,
                                               .skip_reduce = options.skip_reduce,
                                               .full_weights = options.full_weights}));
  return mlp;
}

absl::Status Mlp::Forward(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
                          const at::Tensor& out) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor wide = pass.scratch.Take({x.size(0), own_width_});
  if (gate_) RETURN_IF_ERROR(gate_->Forward(pass, gate_->Prepare(pass, x), {}, wide));
  RETURN_IF_ERROR(up_.Forward(pass, up_.Prepare(pass, x), Gating(wide), wide));
  return down_.Forward(pass, down_.Prepare(pass, wide), epilogue, out);
}

void Mlp::ForwardAlone(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
                       const at::Tensor& out) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor wide = pass.scratch.Take({x.size(0), width_});
  if (gate_) gate_->ForwardAlone(pass, x, {}, wide);
  up_.ForwardAlone(pass, x, Gating(wide), wide);
  down_.ForwardAlone(pass, wide, epilogue, out);
}

}  // namespace loraplex
