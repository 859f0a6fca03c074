#include "backends/kernels/matrix.h"

namespace loraplex {

at::Tensor Dequantize(const Matrix& matrix) {
  at::Tensor weight = matrix.values.to(at::kFloat);
  if (!matrix.quantized()) return weight;
  const auto by_input = [&](const at::Tensor& by_group) {
    const at::Tensor floats = by_group.to(at::kFloat);
    return matrix.groups.defined() ? floats.index_select(1, matrix.groups) : floats;
  };
  if (matrix.zeros.defined()) weight.sub_(by_input(matrix.zeros));
  weight.mul_(by_input(matrix.scales));
  if (matrix.input.smooth.defined()) weight.mul_(matrix.input.smooth);
  return weight;
}

}  // namespace loraplex
