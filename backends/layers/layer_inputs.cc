#include "backends/layers/layer_inputs.h"

#include "backends/layers/row_pieces.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<LayerEmbedding> LayerEmbedding::Load(Loader& loader, Group& group,
                                                    const LayerEmbeddingSpec& spec) {
  LayerEmbedding layer;
  ASSIGN_OR_RETURN(layer.table_, Embedding::LoadTable(loader, group, spec.table, spec.table_scale));
  ASSIGN_OR_RETURN(
      layer.projection_,
      ColumnLinear::Load(loader, group, {.parts = {{spec.projection}}, .gather = true}));
  layer.projection_scale_ = spec.projection_scale;
  ASSIGN_OR_RETURN(layer.norm_, RmsNorm::Load(loader, spec.norm));
  layer.scale_ = spec.scale;
  return layer;
}

absl::Status LayerEmbedding::Forward(const Pass& pass, const at::Tensor& tokens,
                                     const at::Tensor& embedded, const at::Tensor& out) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor looked_up = pass.scratch.Take(out.sizes());
  RETURN_IF_ERROR(table_.Forward(pass, tokens, looked_up));
  RETURN_IF_ERROR(projection_.Forward(pass, projection_.Prepare(pass, embedded),
                                      {.scale = projection_scale_}, out));
  norm_.Forward(pass, out, out);
  pass.kernels.SumPairs(looked_up, /*accumulate=*/true, out);
  ScaleRows(out, scale_);
  return absl::OkStatus();
}

absl::StatusOr<LayerInput> LayerInput::Load(Loader& loader, Group& group,
                                            const LayerInputSpec& spec) {
  LayerInput layer;
  layer.activation_ = spec.activation;
  ASSIGN_OR_RETURN(layer.gate_, ColumnLinear::LoadWhole(loader, group, spec.gate));
  ASSIGN_OR_RETURN(layer.output_, ColumnLinear::LoadWhole(loader, group, spec.output));
  return layer;
}

absl::Status LayerInput::Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& input,
                                 const Epilogue& epilogue, const at::Tensor& out) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor gates = pass.scratch.Take(input.sizes());
  RETURN_IF_ERROR(gate_.Forward(pass, gate_.Prepare(pass, x), {}, gates));
  pass.kernels.Gate(gates, activation_, input);
  return output_.Forward(pass, output_.Prepare(pass, input), epilogue, out);
}

}  // namespace loraplex
