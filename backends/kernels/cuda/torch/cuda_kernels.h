#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_CUDA_KERNELS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_CUDA_KERNELS_H_

#include <map>

#include "backends/kernels/cuda/linear.h"
#include "backends/kernels/cuda/torch/cuda_weight.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/cuda/torch/staging.h"
#include "backends/kernels/kernels.h"

namespace loraplex {

// CudaKernels are the tuned kernels for a GPU. They use cuBLAS for dense products, and the launches
// of the folder above for the rest. Activations have the model's dtype. All methods but Sample only
// queue work, on the main stream.
//
// What they pack for an adapter is in pinned host memory, from where it is copied to the device. A
// call can be captured if its adapters come as a DeviceTable and its plan has been staged.
class CudaKernels final : public Kernels {
 public:
  // While a PlanScope lives, `staged` stands for `plan`, and any other plan is staged only by its
  // first call. Plans are known by their addresses, so no two may have the same one meanwhile.
  class PlanScope {
   public:
    PlanScope(CudaKernels& kernels, const StepPlan& plan, const DevicePlan& staged)
        : kernels_(kernels) {
      kernels.plans_.emplace(&plan, staged);
    }
    PlanScope(const PlanScope&) = delete;
    ~PlanScope() { kernels_.plans_.clear(); }

   private:
    CudaKernels& kernels_;
  };

  // With `side_stream`, LoRA's shrink runs beside the base product. `gpu` must outlive the kernels.
  // With `float8_kv`, their caches hold the NearestFloat8 of keys and values.
  CudaKernels(Gpu& gpu, at::ScalarType dtype, bool side_stream, bool float8_kv = false);

  std::string name() const override { return "tuned (CUDA)"; }
  at::ScalarType dtype() const override { return dtype_; }
  at::TensorOptions activations() const override {
    return at::TensorOptions(gpu_.device()).dtype(dtype_);
  }

  std::unique_ptr<Weight> PackWeight(std::span<const Matrix> matrices, int64_t parts) override;
  std::unique_ptr<Weight> PackAdapterWeight(const at::Tensor& matrix) const override;
  at::Tensor PackAdapterTensor(const at::Tensor& tensor) const override;
  PackedLora PackLora(std::span<const LoraMatrices> modules) const override;
  int64_t KvBlockBytes(const HeadShape& shape) const override;
  at::Tensor NewCacheStore(int64_t blocks, int64_t block_bytes) const override;

  void Linear(const LinearInput& input, const Weight& weight, const Adapters& adapters,
              const Epilogue& epilogue, const at::Tensor& out) override;
  void Quantize(const at::Tensor& x, const Weight& weight, const at::Tensor& codes,
                const at::Tensor& scales) override;
  void Embed(const at::Tensor& tokens, const Weight& table, int64_t first_token,
             const Adapters& adapters, float scale, const at::Tensor& out) override;
  void RmsNorm(const at::Tensor& x, const at::Tensor& weight, float epsilon,
               const at::Tensor& out) override;
  void SumSquares(const at::Tensor& x, const at::Tensor& out) override;
  void RmsNormOfShare(const at::Tensor& x, const at::Tensor& squares, int64_t whole_width,
                      const at::Tensor& weight, float epsilon) override;
  void SoftCap(const at::Tensor& logits, float cap) override;
  void Gate(const at::Tensor& gates, Activation activation, const at::Tensor& x) override;
  void RotateAndStore(const at::Tensor& qkv, const at::Tensor& bias, const Rotation& rotation,
                      const StepPlan& plan, const KvCache& cache) override;
  void Attend(const at::Tensor& qkv, const StepPlan& plan, const KvCache& cache,
              const ScoreRule& rule, const at::Tensor& sinks, const at::Tensor& out) override;
  void Convolve(const at::Tensor& x, const at::Tensor& taps, const StepPlan& plan,
                const StateCache& cache, const at::Tensor& out) override;
  void DeltaRule(const at::Tensor& qkv, const at::Tensor& controls, const DeltaWeights& weights,
                 const StepPlan& plan, const StateCache& cache, const at::Tensor& out) override;
  void Route(const at::Tensor& logits, const RouteRule& rule, const RouteVectors& vectors,
             const at::Tensor& experts, const at::Tensor& weights) override;
  void SumPairs(const at::Tensor& pairs, bool accumulate, const at::Tensor& out) override;
  std::vector<HeadResult> Sample(const at::Tensor& logits, std::span<const HeadRow> rows,
                                 const StepPlan& plan, const at::Tensor& tokens) override;

 private:
  // These are the temporaries of one call. They are freed together, once its streams have joined.
  using Held = std::vector<at::Tensor>;

  void* NewScratch(int64_t bytes, Held& held) const;
  cuda::Pairs SortedPairs(const LinearInput& input, const Weight& weight, int32_t rows, Held& held);
  cuda::Lora LoraOf(const Adapters& adapters, const Weight& weight, int64_t tokens,
                    Held& held) const;
  // `spare` is memory for the result, if it is defined and fits.
  cuda::Product Multiply(const LinearInput& input, const CudaWeight& weight,
                         const cuda::LinearArgs& args, const at::Tensor& spare, Held& held);
  cuda::Product MultiplyCodes(LinearInput input, const CudaWeight& weight, Held& held);
  DevicePlan Staged(const StepPlan& plan);

  Gpu& gpu_;
  const at::ScalarType dtype_;
  const bool side_stream_;
  const at::ScalarType kv_dtype_;
  const at::Tensor counters_;
  // This is empty outside a PlanScope.
  std::map<const StepPlan*, DevicePlan> plans_;
  // This is what SortPairs made for the last operation on experts.
  at::Tensor sorted_pairs_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_CUDA_KERNELS_H_
