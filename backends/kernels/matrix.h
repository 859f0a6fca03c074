#ifndef LORAPLEX_BACKENDS_KERNELS_MATRIX_H_
#define LORAPLEX_BACKENDS_KERNELS_MATRIX_H_

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace loraplex {

// An InputQuantization says how a layer turns its input into int8, for an integer product with int8
// weights.
struct InputQuantization {
  bool enabled = false;
  // This has a float32 for each input, or is undefined. The input is multiplied by it first, and
  // the weight's columns have been divided by it.
  at::Tensor smooth;
  // Each token gets its own scale, its largest magnitude over 127, unless this is above zero.
  float static_scale = 0;
  // With a static scale: q = clamp(round(x / scale) + zero, -128, 127).
  int32_t static_zero = 0;
};

// A Matrix is a weight [outputs, inputs], or a slice of one, in the one form that every checkpoint
// format is read into and every back end packs from. Tensors are contiguous, and on the CPU unless
// they were drawn on a device.
//
// If it is quantized, W[o, i] = (values[o, i] - zeros[o, g]) * scales[o, g], where g = groups[i].
struct Matrix {
  // Values are in the model's dtype if not quantized. Otherwise they are int8, uint8 that holds 4
  // bits each (0 to 15), or float8_e4m3fn.
  at::Tensor values;
  // Scales are [outputs, groups] in float32, bfloat16 or float16, which is how they stay in memory.
  // Undefined if not quantized.
  at::Tensor scales;
  // Zero points are [outputs, groups] in the dtype of `values`. Undefined means zero, as it must
  // for float8.
  at::Tensor zeros;
  // This has each input's group as int32, in any order and with groups of any size. Undefined if
  // there is one group.
  at::Tensor groups;
  // This needs int8 values, one group and no zeros.
  InputQuantization input;
  // Whether kernels may round the inputs of a float8 matrix to float8 too, where that is faster.
  bool float8_inputs = false;
  // Whether the uint8 values are codes of 4-bit floats, and stand for their entries of
  // kFloat4Values. Such a matrix has no zeros.
  bool float4 = false;

  bool quantized() const { return scales.defined(); }
};

// Whether two matrices can be parts or experts of one weight. Their groups, scales and smoothing
// may differ.
inline bool Alike(const Matrix& a, const Matrix& b) {
  return a.values.dtype() == b.values.dtype() && a.input.enabled == b.input.enabled &&
         a.float4 == b.float4;
}

// Returns W as float32 with the smoothing undone, which is what the layer multiplies its plain
// input by.
at::Tensor Dequantize(const Matrix& matrix);

// Returns the matrix of some of the outputs, in the order of the int64 `rows`.
Matrix SelectRows(Matrix matrix, const at::Tensor& rows);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_MATRIX_H_
