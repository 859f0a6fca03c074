// Times each reduce path by size, between ranks that are threads of this process.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "ATen/ops/rand.h"
#include "ATen/ops/zeros.h"
#include "backends/collectives/c10d_group.h"
#include "backends/collectives/group.h"
#include "backends/collectives/shared_memory_group.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "benchmark/benchmark.h"

namespace loraplex {
namespace {

constexpr int kRanks = 2;
// Each rank goes round this many bytes of weights, so that they come from memory as in a model.
constexpr int64_t kWeightBytes = int64_t{48} << 20;

// kNone leaves the reduce out, to show what the others add to the GEMM.
enum class Path { kNone, kFused, kSharedMemory, kC10d };

std::shared_ptr<Group> GroupOf(Path path, int rank) {
  static const auto fused = SharedMemoryGroups(kRanks, Fusion::kAlways).value();
  static const auto one_shot = SharedMemoryGroups(kRanks, Fusion::kNever).value();
  static const auto c10d = C10dGroups(kRanks).value();
  if (path == Path::kNone) return SingleRankGroup();
  return (path == Path::kFused ? fused : path == Path::kC10d ? c10d : one_shot)[rank];
}

void Check(benchmark::State& state, const absl::Status& status) {
  if (!status.ok()) state.SkipWithError(status.ToString());
}

void AllReduce(benchmark::State& state, Path path) {
  const std::shared_ptr<Group> group = GroupOf(path, state.thread_index());
  const at::Tensor values = at::zeros({state.range(0) / 4}, at::kFloat);
  while (state.KeepRunning()) Check(state, group->AllReduce(values));
}

// A row-parallel layer with bfloat16 weights. `inputs` is one rank's share.
void RowLayer(benchmark::State& state, Path path) {
  const int64_t rows = state.range(0);
  const int64_t outputs = state.range(1);
  const int64_t inputs = state.range(2);
  const std::shared_ptr<Group> group = GroupOf(path, state.thread_index());
  const std::unique_ptr<Kernels> kernels = NewCpuKernels(at::kBFloat16, /*threads=*/1);
  const Matrix matrix[] = {{at::rand({outputs, inputs}).to(at::kBFloat16)}};
  std::vector<std::unique_ptr<Weight>> weights(kWeightBytes / matrix[0].values.nbytes() + 1);
  std::ranges::generate(weights, [&] { return kernels->PackWeight(matrix, /*parts=*/1); });
  const LinearInput input = {.x = at::rand({rows, inputs})};
  const at::Tensor out = at::zeros({rows, outputs});

  for (size_t layer = 0; state.KeepRunning(); layer = (layer + 1) % weights.size()) {
    Check(state, group->ProduceAndAllReduce(out, [&](const ColumnsDone* done) {
      kernels->Linear(input, *weights[layer], {}, {.columns_done = done}, out);
    }));
  }
  state.counters["bytes"] = {static_cast<double>(out.nbytes()), benchmark::Counter::kAvgThreads};
}

void OnAllRanks(benchmark::Benchmark* benchmark) {
  benchmark->Threads(kRanks)->UseRealTime()->Unit(benchmark::kMicrosecond);
}

void Sizes(benchmark::Benchmark* benchmark) {
  // From one token of a model 576 wide to 4,096 of them.
  for (const int64_t rows : {1, 16, 128, 512, 4096}) benchmark->Arg(rows * 576 * 4);
  OnAllRanks(benchmark->ArgName("bytes"));
}

void Shapes(benchmark::Benchmark* benchmark) {
  // SmolLM2-135M's down projection, and Llama-3.1-8B's output projection.
  for (const int64_t rows : {1, 4, 16, 64, 128, 512}) benchmark->Args({rows, 576, 1536 / kRanks});
  for (const int64_t rows : {1, 16, 128}) benchmark->Args({rows, 4096, 4096 / kRanks});
  OnAllRanks(benchmark->ArgNames({"rows", "outputs", "inputs"}));
}

BENCHMARK_CAPTURE(AllReduce, shared_memory, Path::kSharedMemory)->Apply(Sizes);
BENCHMARK_CAPTURE(AllReduce, c10d, Path::kC10d)->Apply(Sizes);
BENCHMARK_CAPTURE(RowLayer, no_reduce, Path::kNone)->Apply(Shapes);
BENCHMARK_CAPTURE(RowLayer, fused, Path::kFused)->Apply(Shapes);
BENCHMARK_CAPTURE(RowLayer, shared_memory, Path::kSharedMemory)->Apply(Shapes);
BENCHMARK_CAPTURE(RowLayer, c10d, Path::kC10d)->Apply(Shapes);

}  // namespace
}  // namespace loraplex

BENCHMARK_MAIN();
