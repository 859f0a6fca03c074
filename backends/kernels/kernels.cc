#include "backends/kernels/kernels.h"

namespace loraplex {

Weight::Weight(std::span<const Matrix> matrices, int64_t parts) {
  shape_ = {.experts = std::ssize(matrices) / parts, .inputs = matrices[0].values.size(1)};
  for (const Matrix& part : matrices.first(parts))
    shape_.part_outputs.push_back(part.values.size(0));

  const InputQuantization& first = matrices[0].input;
  for (const Matrix& matrix : matrices) {
    const InputQuantization& input = matrix.input;
    takes_int8_ = takes_int8_ && input.enabled && input.static_scale == first.static_scale &&
                  input.static_zero == first.static_zero &&
                  input.smooth.defined() == first.smooth.defined() &&
                  (!input.smooth.defined() || input.smooth.equal(first.smooth));
  }
}

}  // namespace loraplex
