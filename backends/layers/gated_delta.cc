#include "backends/layers/gated_delta.h"

#include "ATen/ops/cat.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<GatedDelta> GatedDelta::Load(Loader& loader, Group& group,
                                            const DeltaRuleSpec& spec) {
  const DeltaShape& whole = spec.shape;
  const Range key_heads = Split(whole.key_heads, group.rank(), group.size());
  const Range value_heads = Times(key_heads, whole.value_heads / whole.key_heads);
  const Range keys = Times(key_heads, whole.key_dim), values = Times(value_heads, whole.value_dim);

  GatedDelta layer;
  layer.shape_ = whole;
  layer.shape_.key_heads = key_heads.size();
  layer.shape_.value_heads = value_heads.size();
  ASSIGN_OR_RETURN(
      layer.qkv_, ColumnLinear::Load(
                      loader, group,
                      {.parts = {{spec.queries, keys}, {spec.keys, keys}, {spec.values, values}}}));
  ASSIGN_OR_RETURN(layer.gates_,
                   ColumnLinear::Load(loader, group, {.parts = {{spec.gates, values}}}));
  // These are few, and an error in them lasts, so they keep their precision as a router does.
  ASSIGN_OR_RETURN(
      layer.controls_,
      ColumnLinear::Load(loader, group,
                         {.parts = {{spec.strengths, value_heads}, {spec.steps, value_heads}},
                          .quantize_as = ModuleRole::kRouter}));

  ASSIGN_OR_RETURN(const at::Tensor convolution, loader.ReadParameter(spec.convolution));
  const int64_t key_width = whole.key_heads * whole.key_dim;
  const std::vector<at::Tensor> of_parts =
      convolution.squeeze(1).tensor_split(at::IntArrayRef{key_width, 2 * key_width});
  layer.taps_ =
      at::cat({Rows(of_parts[0], keys), Rows(of_parts[1], keys), Rows(of_parts[2], values)})
          .t()
          .contiguous();
  ASSIGN_OR_RETURN(const at::Tensor log_rates, loader.ReadParameter(spec.log_rates));
  ASSIGN_OR_RETURN(const at::Tensor step_biases, loader.ReadParameter(spec.step_biases));
  layer.weights_ = {Rows(log_rates.exp(), value_heads), Rows(step_biases, value_heads)};

  ASSIGN_OR_RETURN(layer.norm_, RmsNorm::Load(loader, spec.norm));
  ASSIGN_OR_RETURN(layer.output_, RowLinear::Load(loader, group, {spec.output, values}));
  return layer;
}

absl::Status GatedDelta::Forward(const Pass& pass, const StepPlan& plan, const StateCache& cache,
                                 const at::Tensor& x, const Epilogue& epilogue,
                                 const at::Tensor& out) const {
  const int64_t rows = x.size(0);
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor qkv = pass.scratch.Take({rows, shape_.channels()});
  const at::Tensor convolved = pass.scratch.Take(qkv.sizes());
  const at::Tensor controls = pass.scratch.Take({rows, 2 * shape_.value_heads}, at::kFloat);
  const at::Tensor gates = pass.scratch.Take({rows, shape_.value_heads * shape_.value_dim});
  const at::Tensor recalled = pass.scratch.Take(gates.sizes());
  RETURN_IF_ERROR(qkv_.Forward(pass, qkv_.Prepare(pass, x), {}, qkv));
  RETURN_IF_ERROR(gates_.Forward(pass, gates_.Prepare(pass, x), {}, gates));
  RETURN_IF_ERROR(controls_.Forward(pass, controls_.Prepare(pass, x), {}, controls));
  pass.kernels.Convolve(qkv, taps_, plan, cache, convolved);
  pass.kernels.DeltaRule(convolved, controls, weights_, plan, cache, recalled);
  norm_.Forward(pass, recalled, recalled);
  pass.kernels.Gate(gates, Activation::kSwiGlu, recalled);
  return output_.Forward(pass, output_.Prepare(pass, recalled), epilogue, out);
}

}  // namespace loraplex
