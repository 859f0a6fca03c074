#include "backends/layers/router.h"

#include <utility>

#include "backends/layers/row_patch.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Scorer> Scorer::Load(Loader& loader, const LinearSpec& spec) {
  Scorer scorer;
  scorer.module_ = spec.module;
  ASSIGN_OR_RETURN(scorer.projection_, Projection::Load(loader, {spec.Whole()}, {}));
  if (spec.bias) {
    ASSIGN_OR_RETURN(scorer.bias_, loader.ReadBias(spec.Whole()));
  }
  return scorer;
}

void Scorer::Forward(const Pass& pass, const at::Tensor& x, Activation activation,
                     const at::Tensor& out) const {
  const Epilogue epilogue{.bias = bias_, .activation = activation};
  projection_.Apply(pass, {.x = x}, epilogue, out);
  PatchOutputs(pass, module_, x, epilogue, out);
}

absl::StatusOr<Router> Router::Load(Loader& loader, const MoeSpec& spec) {
  Router router;
  router.experts_ = spec.experts();
  router.rule_ = spec.route;
  ASSIGN_OR_RETURN(router.logits_, Scorer::Load(loader, spec.router));
  if (spec.choice_bias) {
    router.choice_bias_name_ = spec.choice_bias->name;
    ASSIGN_OR_RETURN(router.vectors_.choice_bias, loader.ReadParameter(*spec.choice_bias));
  }
  if (spec.expert_scales) {
    router.scales_name_ = spec.expert_scales->name;
    ASSIGN_OR_RETURN(router.vectors_.scales, loader.ReadParameter(*spec.expert_scales));
  }
  return router;
}

void Router::Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
                     const at::Tensor& weights) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor logits = pass.scratch.Take({x.size(0), experts_}, at::kFloat);
  logits_.Forward(pass, x, Activation::kNone, logits);
  using Replaced = std::pair<const at::Tensor*, const at::Tensor*>;
  const auto replaced_by = [&](const Adapter& adapter) {
    return Replaced(adapter.vector(choice_bias_name_), adapter.vector(scales_name_));
  };
  pass.rows.ForEachVariant(x.size(0), Replaced(), replaced_by, [&](Range rows, Replaced own) {
    const RouteVectors vectors{own.first ? *own.first : vectors_.choice_bias,
                               own.second ? *own.second : vectors_.scales};
    pass.kernels.Route(Rows(logits, rows), rule_, vectors, Rows(experts, rows),
                       Rows(weights, rows));
  });
}

}  // namespace loraplex
