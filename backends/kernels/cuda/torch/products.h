#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_PRODUCTS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_PRODUCTS_H_

#include <vector>

#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/torch/cuda_weight.h"
#include "backends/kernels/cuda/torch/gpu.h"

namespace loraplex {

// A BaseProduct queues x W^T for one linear operation, through a library or through cuda::Multiply,
// whichever is faster for its coding and size. Its result lasts as long as it does.
class BaseProduct {
 public:
  // `args` describes the operation, with its pairs sorted. `ends` holds Pairs::ends. `spare` is
  // memory that may take the result, if it is defined.
  BaseProduct(Gpu& gpu, const LinearInput& input, const CudaWeight& weight,
              const cuda::LinearArgs& args, const at::Tensor& ends, const at::Tensor& spare);

  const cuda::Product& result() const { return result_; }

 private:
  cuda::Product Choose(const at::Tensor& ends, const at::Tensor& spare);
  cuda::Product WithOwnKernel();
  cuda::Product OfFloats(const at::Tensor& matrix, const at::Tensor& spare);
  cuda::Product OfCodes();
  cuda::Product OfBlocks();
  cuda::Product OfGroups(const at::Tensor& ends);
  at::Tensor Dequantized();
  at::Tensor Empty(at::IntArrayRef sizes, at::ScalarType dtype);

  // Logits and routers keep float32.
  bool wants_float32() const { return args_.out.type == cuda::DType::kFloat32; }

  Gpu& gpu_;
  const LinearInput& input_;
  const CudaWeight& weight_;
  const cuda::LinearArgs& args_;
  std::vector<at::Tensor> held_;
  cuda::Product result_;
};

// Queues cuda::Quantize for `x`.
void QuantizeRows(Gpu& gpu, const at::Tensor& x, const CudaWeight& weight, const at::Tensor& codes,
                  const at::Tensor& scales);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_PRODUCTS_H_
