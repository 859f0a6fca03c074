#ifndef LORAPLEX_BACKENDS_KERNELS_REFERENCE_REFERENCE_KERNELS_H_
#define LORAPLEX_BACKENDS_KERNELS_REFERENCE_REFERENCE_KERNELS_H_

#include "backends/kernels/kernels.h"

namespace loraplex {

// ReferenceKernels implement every kernel in plain ATen, for any LibTorch device. A back end for a
// new accelerator derives from them and overrides kernels one at a time. Results may vary in their
// last bits with the batch.
class ReferenceKernels : public Kernels {
 public:
  // With `float8_kv`, their caches hold the NearestFloat8 of keys and values.
  ReferenceKernels(at::Device device, at::ScalarType dtype, bool float8_kv = false)
      : options_(at::TensorOptions(device).dtype(dtype)), float8_kv_(float8_kv) {}

  std::string name() const override { return "reference"; }
  at::ScalarType dtype() const override { return options_.dtype().toScalarType(); }
  at::TensorOptions activations() const override { return options_; }

  std::unique_ptr<Weight> PackWeight(std::span<const Matrix> matrices, int64_t parts) override;
  std::unique_ptr<Weight> PackAdapterWeight(const at::Tensor& matrix) const override;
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
  // A cache keeps 8-bit floats as bytes, since few operators take them as they are.
  at::ScalarType kv_dtype() const { return float8_kv_ ? at::kByte : dtype(); }

  at::TensorOptions options_;
  bool float8_kv_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_REFERENCE_REFERENCE_KERNELS_H_
