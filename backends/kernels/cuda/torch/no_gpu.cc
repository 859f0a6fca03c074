// Lets the kernels' tests link without the CUDA back end. They then skip the cases for a GPU.

#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/cuda/torch/mirrored_kernels.h"

namespace loraplex {

int Gpu::Count() { return 0; }

std::unique_ptr<Gpu> Gpu::Open(int index) {
  TORCH_CHECK(false, "this program was built without a GPU");
}

std::unique_ptr<Kernels> NewMirroredKernels(at::ScalarType dtype, bool reference, bool float8_kv) {
  return nullptr;
}

}  // namespace loraplex
