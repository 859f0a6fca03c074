#include "backends/kernels/cuda/torch/mirrored_kernels.h"

#include <map>
#include <utility>

#include "ATen/ops/empty.h"
#include "backends/kernels/cuda/torch/cuda_kernels.h"
#include "backends/kernels/reference/reference_kernels.h"

namespace loraplex {
namespace {

// The device's copies of the storages of one call, which go back when it ends.
class Mirror {
 public:
  explicit Mirror(const Gpu& gpu) : gpu_(gpu) {}
  Mirror(const Mirror&) = delete;
  ~Mirror() {
    for (const auto& [storage, copies] : copies_) copies.first.copy_(copies.second);
  }

  at::Tensor operator()(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    auto& [host, device] = copies_[tensor.storage().unsafeGetStorageImpl()];
    if (!host.defined()) {
      host = at::empty({0}, at::kByte).set_(tensor.storage());
      device = gpu_.Empty(host.sizes(), at::kByte).copy_(host);
    }
    return gpu_.Empty({0}, tensor.scalar_type())
        .set_(device.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }

  Adapters operator()(Adapters adapters) {
    adapters.indices = (*this)(adapters.indices);
    return adapters;
  }

  KvCache operator()(const KvCache& cache) {
    return {cache.shape, (*this)(cache.blocks), cache.group};
  }

  StateCache operator()(const StateCache& cache) {
    return {cache.shape, (*this)(cache.blocks), cache.first_block};
  }

 private:
  const Gpu& gpu_;
  std::map<const c10::StorageImpl*, std::pair<at::Tensor, at::Tensor>> copies_;
};

class MirroredKernels final : public Kernels {
 public:
  MirroredKernels(at::ScalarType dtype, bool reference, bool float8_kv) : gpu_(Gpu::Open(0)) {
    if (reference) {
      inner_ = std::make_unique<ReferenceKernels>(gpu_->device(), dtype, float8_kv);
    } else {
      inner_ = std::make_unique<CudaKernels>(*gpu_, dtype, /*side_stream=*/true, float8_kv);
    }
  }

  std::string name() const override { return inner_->name(); }
  at::ScalarType dtype() const override { return inner_->dtype(); }
  at::TensorOptions activations() const override { return inner_->activations().device(at::kCPU); }

  std::unique_ptr<Weight> PackWeight(std::span<const Matrix> matrices, int64_t parts) override {
    return inner_->PackWeight(matrices, parts);
  }
  std::unique_ptr<Weight> PackAdapterWeight(const at::Tensor& matrix) const override {
    return inner_->PackAdapterWeight(matrix);
  }
  PackedLora PackLora(std::span<const LoraMatrices> modules) const override {
    return inner_->PackLora(modules);
  }
  int64_t KvBlockBytes(const HeadShape& shape) const override {
    return inner_->KvBlockBytes(shape);
  }
  at::Tensor NewCacheStore(int64_t blocks, int64_t block_bytes) const override {
    return inner_->NewCacheStore(blocks, block_bytes).cpu();
  }

  void Linear(const LinearInput& input, const Weight& weight, const Adapters& adapters,
              const Epilogue& epilogue, const at::Tensor& out) override {
    {
      Mirror on(*gpu_);
      LinearInput moved = input;
      Epilogue rest = epilogue;
      for (at::Tensor* tensor : {&moved.x, &moved.experts, &moved.codes, &moved.scales, &rest.bias,
                                 &rest.gate, &rest.row_scale, &rest.residual}) {
        *tensor = on(*tensor);
      }
      rest.columns_done = nullptr;
      rest.norm = nullptr;
      inner_->Linear(moved, weight, on(adapters), rest, on(out));
    }
    if (epilogue.columns_done != nullptr) (*epilogue.columns_done)(0, out.size(1));
  }

  void Quantize(const at::Tensor& x, const Weight& weight, const at::Tensor& codes,
                const at::Tensor& scales) override {
    Mirror on(*gpu_);
    inner_->Quantize(on(x), weight, on(codes), on(scales));
  }

  void Embed(const at::Tensor& tokens, const Weight& table, int64_t first_token,
             const Adapters& adapters, float scale, const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->Embed(on(tokens), table, first_token, on(adapters), scale, on(out));
  }

  void RmsNorm(const at::Tensor& x, const at::Tensor& weight, float epsilon,
               const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->RmsNorm(on(x), on(weight), epsilon, on(out));
  }

  void SumSquares(const at::Tensor& x, const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->SumSquares(on(x), on(out));
  }

  void RmsNormOfShare(const at::Tensor& x, const at::Tensor& squares, int64_t whole_width,
                      const at::Tensor& weight, float epsilon) override {
    Mirror on(*gpu_);
    inner_->RmsNormOfShare(on(x), on(squares), whole_width, on(weight), epsilon);
  }

  void SoftCap(const at::Tensor& logits, float cap) override {
    Mirror on(*gpu_);
    inner_->SoftCap(on(logits), cap);
  }

  void Gate(const at::Tensor& gates, Activation activation, const at::Tensor& x) override {
    Mirror on(*gpu_);
    inner_->Gate(on(gates), activation, on(x));
  }

  void RotateAndStore(const at::Tensor& qkv, const at::Tensor& bias, const Rotation& rotation,
                      const StepPlan& plan, const KvCache& cache) override {
    Mirror on(*gpu_);
    inner_->RotateAndStore(on(qkv), on(bias), {on(rotation.angles), on(rotation.query_scales)},
                           plan, on(cache));
  }

  void Attend(const at::Tensor& qkv, const StepPlan& plan, const KvCache& cache,
              const ScoreRule& rule, const at::Tensor& sinks, const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->Attend(on(qkv), plan, on(cache), rule, on(sinks), on(out));
  }

  void Convolve(const at::Tensor& x, const at::Tensor& taps, const StepPlan& plan,
                const StateCache& cache, const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->Convolve(on(x), on(taps), plan, on(cache), on(out));
  }

  void DeltaRule(const at::Tensor& qkv, const at::Tensor& controls, const DeltaWeights& weights,
                 const StepPlan& plan, const StateCache& cache, const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->DeltaRule(on(qkv), on(controls), {on(weights.rates), on(weights.step_biases)}, plan,
                      on(cache), on(out));
  }

  void Route(const at::Tensor& logits, const RouteRule& rule, const RouteVectors& vectors,
             const at::Tensor& experts, const at::Tensor& weights) override {
    Mirror on(*gpu_);
    inner_->Route(on(logits), rule, {on(vectors.choice_bias), on(vectors.scales)}, on(experts),
                  on(weights));
  }

  void SumPairs(const at::Tensor& pairs, bool accumulate, const at::Tensor& out) override {
    Mirror on(*gpu_);
    inner_->SumPairs(on(pairs), accumulate, on(out));
  }

  std::vector<HeadResult> Sample(const at::Tensor& logits, std::span<const HeadRow> rows,
                                 const StepPlan& plan, const at::Tensor& tokens) override {
    Mirror on(*gpu_);
    return inner_->Sample(on(logits), rows, plan, on(tokens));
  }

 private:
  const std::unique_ptr<Gpu> gpu_;
  std::unique_ptr<Kernels> inner_;
};

}  // namespace

std::unique_ptr<Kernels> NewMirroredKernels(at::ScalarType dtype, bool reference, bool float8_kv) {
  if (Gpu::Count() == 0) return nullptr;
  return std::make_unique<MirroredKernels>(dtype, reference, float8_kv);
}

}  // namespace loraplex
