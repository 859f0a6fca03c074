#ifndef LORAPLEX_BACKENDS_WEIGHTS_VIEWS_H_
#define LORAPLEX_BACKENDS_WEIGHTS_VIEWS_H_

#include "ATen/core/Tensor.h"
#include "backends/models/slices.h"

namespace loraplex {

// These return views of a matrix. An undefined tensor stays so. The whole is the same tensor
// object, which costs nothing and lets Kernels::PackLora tell that it is shared.
inline at::Tensor Rows(const at::Tensor& matrix, Range range) {
  if (!matrix.defined() || range.size() == matrix.size(0)) return matrix;
  return matrix.slice(0, range.begin, range.end);
}

inline at::Tensor Columns(const at::Tensor& matrix, Range range) {
  if (!matrix.defined() || range.size() == matrix.size(1)) return matrix;
  return matrix.slice(1, range.begin, range.end);
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_VIEWS_H_
