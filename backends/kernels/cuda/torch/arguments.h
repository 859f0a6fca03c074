// These helpers turn tensors into the launches' plain arguments, and launch with them.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_ARGUMENTS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_ARGUMENTS_H_

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/kernels.h"

namespace loraplex {

inline cuda::DType CudaType(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return cuda::DType::kBFloat16;
  if (dtype == at::kHalf) return cuda::DType::kFloat16;
  return dtype == at::kInt ? cuda::DType::kInt32 : cuda::DType::kFloat32;
}

// DataOf and RowsOf give null for an undefined tensor.
template <typename T = void>
T* DataOf(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

inline cuda::Rows RowsOf(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.data_ptr(), matrix.stride(0), CudaType(matrix.scalar_type())};
}

inline int32_t Size(const at::Tensor& tensor, int64_t dimension) {
  return static_cast<int32_t>(tensor.size(dimension));
}

// If a norm is on offer, marks it as done and returns it for the launch that must then compute it.
inline cuda::RowNorm Take(FollowingNorm* norm) {
  if (norm == nullptr) return {};
  norm->done = true;
  return {DataOf<float>(norm->weight), norm->epsilon, RowsOf(norm->out)};
}

inline void Check(cuda::LaunchStatus status) { TORCH_CHECK(status.ok(), "CUDA: ", status.error); }

template <typename Args>
void Launch(Gpu& gpu, cuda::LaunchStatus (*kernel)(const Args&, cuda::Stream), const Args& args) {
  gpu.Launch([kernel, args](void* stream) { Check(kernel(args, stream)); });
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_ARGUMENTS_H_
