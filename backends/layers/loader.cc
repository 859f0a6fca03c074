#include "backends/layers/loader.h"

#include "backends/weights/views.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<at::Tensor> Loader::ReadBias(const MatrixSlice& slice) {
  ASSIGN_OR_RETURN(const at::Tensor bias, checkpoint.ReadBias(slice.module, slice.outputs));
  if (base.vectors.emplace(slice.module, bias).second) weight_bytes += bias.nbytes();
  return Rows(bias, slice.rows).to(kernels.activations().device());
}

absl::StatusOr<at::Tensor> Loader::ReadNorm(const NormSpec& norm) {
  ASSIGN_OR_RETURN(const at::Tensor weight,
                   checkpoint.ReadNorm(norm.module, norm.width, norm.weight_offset));
  base.vectors[norm.module] = weight;
  weight_bytes += weight.nbytes();
  return weight.to(kernels.activations().device());
}

}  // namespace loraplex
