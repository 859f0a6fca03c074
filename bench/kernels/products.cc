// Times the tuned products on all cores, with each matrix unit that this CPU has, and LibTorch's
// product in bfloat16. The weights have the shape of a 1B model's MLP, and outgrow the caches.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "ATen/Parallel.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/full.h"
#include "ATen/ops/mm.h"
#include "ATen/ops/randn.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "backends/kernels/cpu/matrix_unit.h"
#include "backends/parallel/resources.h"

namespace loraplex {
namespace {

constexpr int64_t kInputs = 2048, kOutputs = 8192, kRounds = 5, kPromptRows = 512;
// A call on a few rows reads so many bytes of weights. One on a prompt reads a single matrix.
constexpr int64_t kStreamedBytes = 512 << 20;

struct Contender {
  std::string name;
  int64_t matrices = 1;
  int64_t matrix_bytes = 0;
  std::function<void(const at::Tensor& x, int64_t matrix)> multiply;
};

Contender Tuned(const cpu::MatrixUnit& unit, const Matrix& matrix) {
  cpu::UseMatrixUnit(unit);
  const std::shared_ptr<Kernels> kernels = NewCpuKernels(at::kBFloat16, UsableCpus());
  const auto bytes = static_cast<int64_t>(matrix.values.nbytes());
  std::vector<std::shared_ptr<Weight>> weights(kStreamedBytes / bytes);
  for (auto& weight : weights) weight = kernels->PackWeight({&matrix, 1}, 1);
  const at::Tensor out = at::empty({kPromptRows, kOutputs});
  return {kernels->name() + (matrix.quantized() ? " w8a8" : ""), std::ssize(weights), bytes,
          [=](const at::Tensor& x, int64_t index) {
            kernels->Linear({.x = x}, *weights[index], {}, {}, out.narrow(0, 0, x.size(0)));
          }};
}

// Contenders take turns, so that a slow moment hurts them alike.
void Time(const std::vector<Contender>& contenders, int64_t rows) {
  const at::Tensor x = at::randn({rows, kInputs});
  std::vector<std::vector<double>> seconds(contenders.size());
  for (int64_t round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      const int64_t matrices = rows < kPromptRows ? contenders[i].matrices : 1;
      const auto start = std::chrono::steady_clock::now();
      for (int64_t matrix = 0; matrix < matrices; ++matrix) contenders[i].multiply(x, matrix);
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      seconds[i].push_back(time.count() / matrices);
    }
  }
  for (size_t i = 0; i < contenders.size(); ++i) {
    std::ranges::sort(seconds[i]);
    const double median = seconds[i][kRounds / 2];
    std::printf("%3ld rows, %-34s %8.3f ms %6.1f GB/s %6.0f GFLOP/s\n", rows,
                contenders[i].name.c_str(), median * 1e3, contenders[i].matrix_bytes / median / 1e9,
                2e-9 * rows * kInputs * kOutputs / median);
  }
}

void Run() {
  at::set_num_threads(1);
  const at::Tensor values = at::randn({kOutputs, kInputs});
  const Matrix plain{values.to(at::kBFloat16)};
  const Matrix integers{.values = values.mul(20).to(at::kChar),
                        .scales = at::full({kOutputs, 1}, 0.05),
                        .input = {.enabled = true}};
  std::vector<Contender> contenders;
  for (const char* name : {"none", "avx512_bf16", "amx"}) {
    const absl::StatusOr<cpu::MatrixUnit> unit = cpu::OpenMatrixUnit(name);
    if (!unit.ok()) continue;
    contenders.push_back(Tuned(*unit, plain));
    // Only AMX has products of int8 of its own.
    if (!unit->pairs || unit->tiles != nullptr) contenders.push_back(Tuned(*unit, integers));
  }
  for (const int64_t rows : {1, 2, 4, 8, 16}) Time(contenders, rows);
  Time(contenders, kPromptRows);

  // LibTorch comes last, because its threads spin on the cores long after a product.
  at::set_num_threads(UsableCpus());
  at::Tensor out = at::empty({kPromptRows, kOutputs}, at::kBFloat16);
  const auto multiply = [&](const at::Tensor& x, int64_t) {
    at::mm_out(out, x.to(at::kBFloat16), plain.values.t());
  };
  Time({{"LibTorch", 1, contenders[0].matrix_bytes, multiply}}, kPromptRows);
}

}  // namespace
}  // namespace loraplex

int main() { loraplex::Run(); }
