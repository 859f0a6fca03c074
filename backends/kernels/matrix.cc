#include "backends/kernels/matrix.h"

#include "ATen/ops/tensor.h"
#include "backends/kernels/records.h"

namespace loraplex {

at::Tensor Dequantize(const Matrix& matrix) {
  at::Tensor weight = matrix.float4
                          ? at::tensor(at::ArrayRef<float>(kFloat4Values), matrix.values.device())
                                .take(matrix.values.to(at::kLong))
                          : matrix.values.to(at::kFloat);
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

Matrix SelectRows(Matrix matrix, const at::Tensor& rows) {
  for (at::Tensor* by_row : {&matrix.values, &matrix.scales, &matrix.zeros}) {
    if (by_row->defined()) *by_row = by_row->index_select(0, rows.to(by_row->device()));
  }
  return matrix;
}

}  // namespace loraplex
