#include "backends/layers/mlp.h"

#include <utility>

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Mlp> Mlp::Load(Loader& loader, Group& group, const std::string& module,
                              const StreamSpec& stream, const MlpSpec& spec, Options options) {
  const ColumnLinear::Part gate{module + ".gate_proj", spec.width};
  const ColumnLinear::Part up{module + ".up_proj", spec.width};
  const auto load = [&](std::vector<ColumnLinear::Part> parts) {
    return ColumnLinear::Load(loader, group,
                              {.parts = std::move(parts),
                               .inputs = stream.hidden,
                               .bias = spec.bias,
                               .full_weights = options.full_weights});
  };
  Mlp mlp;
  mlp.width_ = spec.width;
  mlp.own_width_ = Split(spec.width, group.rank(), group.size()).size();
  mlp.residual_scale_ = stream.residual_scale;
  if (loader.checkpoint.StoredAlike(gate.module, up.module)) {
    ASSIGN_OR_RETURN(mlp.up_, load({gate, up}));
  } else {
    ASSIGN_OR_RETURN(mlp.gate_, load({gate}));
    ASSIGN_OR_RETURN(mlp.up_, load({up}));
  }
  ASSIGN_OR_RETURN(mlp.down_, RowLinear::Load(loader, group,
                                              {.module = module + ".down_proj",
                                               .outputs = stream.hidden,
                                               .inputs = spec.width,
                                               .bias = spec.bias,
                                               .skip_reduce = options.skip_reduce,
                                               .full_weights = options.full_weights}));
  return mlp;
}

absl::Status Mlp::AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                        const at::Tensor& row_scale, FollowingNorm* norm) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor wide = pass.scratch.Take({x.size(0), own_width_});
  if (gate_) RETURN_IF_ERROR(gate_->Forward(pass, gate_->Prepare(pass, x), {}, wide));
  RETURN_IF_ERROR(
      up_.Forward(pass, up_.Prepare(pass, x),
                  {.activation = Activation::kSwiGlu, .gate = gate_ ? wide : at::Tensor()}, wide));
  return down_.Forward(
      pass, down_.Prepare(pass, wide),
      {.row_scale = row_scale, .scale = residual_scale_, .residual = hidden, .norm = norm}, hidden);
}

void Mlp::AddToAlone(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                     const at::Tensor& row_scale) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor wide = pass.scratch.Take({x.size(0), width_});
  if (gate_) gate_->ForwardAlone(pass, x, {}, wide);
  up_.ForwardAlone(pass, x,
                   {.activation = Activation::kSwiGlu, .gate = gate_ ? wide : at::Tensor()}, wide);
  down_.ForwardAlone(
      pass, wide, {.row_scale = row_scale, .scale = residual_scale_, .residual = hidden}, hidden);
}

}  // namespace loraplex
