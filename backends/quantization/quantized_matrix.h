#ifndef LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZED_MATRIX_H_
#define LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZED_MATRIX_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "backends/kernels/matrix.h"
#include "backends/models/slices.h"
#include "backends/quantization/quantization_config.h"
#include "backends/weights/tensor_index.h"

namespace loraplex {

// QuantizedModules holds each scheme under its module's canonical name.
using QuantizedModules = std::map<std::string, Scheme>;

// Returns the modules that are stored with scales. It is an error if the config has no scheme for
// one.
absl::StatusOr<QuantizedModules> FindQuantizedModules(const TensorIndex& tensors,
                                                      const QuantizationConfig& config,
                                                      const ModuleNames& names);

// Reads only what the slice needs, wherever its edges fall, and keeps only the groups that it uses.
absl::StatusOr<Matrix> ReadQuantizedMatrix(TensorIndex& tensors, const Scheme& scheme,
                                           const MatrixSlice& slice);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_QUANTIZATION_QUANTIZED_MATRIX_H_
