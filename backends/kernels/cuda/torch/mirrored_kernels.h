// Mirrored kernels let a test that is written with CPU tensors run on a GPU.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_MIRRORED_KERNELS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_MIRRORED_KERNELS_H_

#include <memory>

#include "backends/kernels/kernels.h"

namespace loraplex {

// Returns the CUDA kernels, or the reference ones, on the first GPU. Each call copies its tensors
// there and back, with their strides, alignment and aliasing. The result is null if there is no
// GPU.
std::unique_ptr<Kernels> NewMirroredKernels(at::ScalarType dtype, bool reference,
                                            bool float8_kv = false);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_MIRRORED_KERNELS_H_
