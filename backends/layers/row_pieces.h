// These functions spread ATen's elementwise work on a step's rows over the step's threads, since
// LibTorch has only one of its own beside the tuned CPU kernels. In any other back end they make
// the one call that they stand for.

#ifndef LORAPLEX_BACKENDS_LAYERS_ROW_PIECES_H_
#define LORAPLEX_BACKENDS_LAYERS_ROW_PIECES_H_

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"
#include "backends/models/slices.h"

namespace loraplex {

// Covers the first dimension of `rows` with calls of `work`, which may run at the same time and
// must call no kernel. What one of them throws is thrown again when all are done.
void ForRowPieces(const at::Tensor& rows, absl::FunctionRef<void(Range)> work);

// `from` and `to` have the same number of rows.
void CopyRows(const at::Tensor& from, const at::Tensor& to);
void ScaleRows(const at::Tensor& rows, float factor);
void ZeroRows(const at::Tensor& rows);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ROW_PIECES_H_
