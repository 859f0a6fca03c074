#ifndef LORAPLEX_BACKENDS_WEIGHTS_VIEWS_H_
#define LORAPLEX_BACKENDS_WEIGHTS_VIEWS_H_

#include "ATen/core/Tensor.h"
#include "ATen/ops/tensor.h"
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

// Returns, as int64 on the CPU, which of the slice's rows a rank holds, counted from the first.
inline at::Tensor HeldRowNumbers(const MatrixSlice& slice) {
  return at::tensor(slice.pattern.TakenFrom(slice.rows.size()));
}

// Returns the rows that a rank holds, of a tensor with a row for each of the module's. It is a view
// unless the slice has a pattern.
inline at::Tensor HeldRows(const at::Tensor& whole, const MatrixSlice& slice) {
  at::Tensor rows = Rows(whole, slice.rows);
  if (!rows.defined() || slice.pattern.takes_all()) return rows;
  return rows.index_select(0, HeldRowNumbers(slice).to(rows.device()));
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_VIEWS_H_
