#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_CUDA_WEIGHT_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_CUDA_WEIGHT_H_

#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "backends/kernels/cuda/weight.h"
#include "backends/kernels/kernels.h"

namespace loraplex {

// A CudaWeight owns a weight in one allocation, laid out as cuda::DeviceWeight says.
class CudaWeight final : public Weight {
 public:
  using Allocate = absl::FunctionRef<at::Tensor(at::IntArrayRef sizes, at::ScalarType dtype)>;

  CudaWeight(std::span<const Matrix> matrices, int64_t parts, at::ScalarType dtype,
             Allocate allocate);

  static const CudaWeight& Of(const Weight& weight) {
    return static_cast<const CudaWeight&>(weight);
  }

  // Returns the same weight in the memory that `copy` makes of this one's. It must not be
  // quantized.
  std::unique_ptr<Weight> Copy(absl::FunctionRef<at::Tensor(const at::Tensor&)> copy) const;

  int64_t bytes() const override { return static_cast<int64_t>(storage_.nbytes()); }
  const cuda::DeviceWeight& raw() const { return raw_; }
  // Returns the rows of all experts, as [experts * outputs, inputs], for a library's product. It is
  // undefined for a weight that is weight-only, unless it takes_float8.
  const at::Tensor& matrix() const { return matrix_; }
  // Returns whether the weight is float8 with one scale an output, and its inputs may be rounded to
  // float8.
  bool takes_float8() const { return matrix_.defined() && raw_.coding == cuda::Coding::kFloat8; }

 private:
  void PackFloats(std::span<const Matrix> matrices, at::ScalarType dtype, Allocate allocate);
  void PackCodes(std::span<const Matrix> matrices, at::ScalarType dtype, Allocate allocate);
  void UseFloats(at::Tensor storage);

  at::Tensor storage_;
  at::Tensor matrix_;
  cuda::DeviceWeight raw_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_CUDA_WEIGHT_H_
