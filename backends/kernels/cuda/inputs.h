// Gives Multiply its inputs as each matrix takes them, where it cannot read them as they are.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_INPUTS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_INPUTS_H_

#include "backends/kernels/cuda/linear.h"

namespace loraplex::cuda {

// Fills `inputs`, [parts, rows of the output, depth], with reordered and padded rows of x, or of
// int8 codes for a weight that takes those. If it quantizes, it fills `scales`, [parts, rows].
LaunchStatus PrepareInputs(const MultiplyArgs& args, void* inputs, float* scales, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_INPUTS_H_
