#include "backends/kernels/testing/kernels_fixture.h"

#include <cmath>
#include <numbers>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/tensor.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/cuda/torch/mirrored_kernels.h"
#include "backends/kernels/reference/reference_kernels.h"
#include "hwy/highway.h"

namespace loraplex {
namespace {

std::vector<Variant> Variants(const std::vector<int64_t>& targets) {
  std::vector<Variant> variants;
  for (const int64_t target : targets) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      variants.push_back({target, dtype});
    }
  }
  return variants;
}

}  // namespace

std::vector<Variant> TunedVariants() { return Variants(hwy::SupportedAndGeneratedTargets()); }
std::vector<Variant> ReferenceVariants() { return Variants({Variant::kReference}); }
std::vector<Variant> GpuVariants() { return Variants({Variant::kCuda, Variant::kReferenceOnGpu}); }

std::string NameOf(const testing::TestParamInfo<Variant>& info) {
  const int64_t target = info.param.target;
  const char* name = target > 0                 ? hwy::TargetName(target)
                     : target == Variant::kCuda ? "CUDA"
                                                : "ATen";
  return std::string(name) + "_" + at::toString(info.param.dtype);
}

at::Tensor Exact(const at::Tensor& tensor) { return tensor.to(at::kDouble); }
at::Tensor Ints(const std::vector<int32_t>& values) { return at::tensor(values, at::kInt); }
at::Tensor Silu(const at::Tensor& x) { return x.mul(x.sigmoid()); }
at::Tensor Gelu(const at::Tensor& x) {
  return x.add(x.pow(3), 0.044715).mul(std::sqrt(2 / std::numbers::pi)).tanh().add(1).mul(x).div(2);
}
bool All(const at::Tensor& truths) { return truths.all().item<bool>(); }

at::Tensor PoisonedStore(const Kernels& kernels, int64_t blocks, int64_t block_bytes) {
  return kernels.NewCacheStore(blocks, block_bytes).fill_(kPoison);
}

KernelsTest::KernelsTest() : generator_(at::detail::createCPUGenerator(7)) {
  hwy::SetSupportedTargetsForTest(tuned() ? GetParam().target : 0);
  kernels_ = NewKernels(3);
}

KernelsTest::~KernelsTest() { hwy::SetSupportedTargetsForTest(0); }

void KernelsTest::SetUp() {
  if (kernels_ == nullptr) GTEST_SKIP() << "no GPU";
}

bool KernelsTest::emulated() {
  return GetParam().target == Variant::kCuda && Gpu::Open(0)->device().is_cpu();
}

std::unique_ptr<Kernels> KernelsTest::NewKernels(int threads, bool float8_kv) {
  const int64_t target = GetParam().target;
  if (tuned()) return NewCpuKernels(dtype(), threads, float8_kv);
  if (target == Variant::kReference) {
    return std::make_unique<ReferenceKernels>(at::kCPU, dtype(), float8_kv);
  }
  return NewMirroredKernels(dtype(), /*reference=*/target == Variant::kReferenceOnGpu, float8_kv);
}

at::Tensor KernelsTest::Normal(at::IntArrayRef sizes, at::TensorOptions options, double deviation) {
  return at::randn(sizes, generator_).mul(deviation).to(options);
}

at::Tensor KernelsTest::Activations(int64_t rows, int64_t width) {
  return Normal({rows, width + 3}, kernels_->activations()).narrow(1, 1, width);
}

at::Tensor KernelsTest::Poisoned(int64_t rows, int64_t width) {
  return Activations(rows, width).fill_(NAN);
}

void KernelsTest::ExpectClose(const at::Tensor& actual, const at::Tensor& expected) {
  const at::ScalarType rounding = tuned() ? at::kFloat : dtype();
  const double tolerance = rounding == at::kFloat ? 1e-5 : rounding == at::kHalf ? 2e-3 : 1.6e-2;
  ASSERT_EQ(actual.sizes(), expected.sizes());
  EXPECT_LE(Exact(actual).sub(expected).abs().max().item<double>(),
            tolerance * expected.abs().max().item<double>());
}

}  // namespace loraplex
