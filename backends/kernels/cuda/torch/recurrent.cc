// The methods of CudaKernels that read and write recurrent states.

#include "backends/kernels/cuda/recurrent.h"

#include "backends/kernels/cuda/torch/arguments.h"
#include "backends/kernels/cuda/torch/cuda_kernels.h"

namespace loraplex {
namespace {

cuda::PagedStates StatesOf(const StateCache& cache, const DevicePlan& plan) {
  if (!plan.states.defined()) return {cache.shape};
  const int64_t rows = plan.positions.size(0);
  const int32_t* const states = DataOf<int32_t>(plan.states);
  return {.shape = cache.shape,
          .blocks = DataOf<float>(cache.blocks),
          .block_stride = cache.blocks.stride(0),
          .block_floats = Size(cache.blocks, 1),
          .block_ids = states + 2 * rows + cache.first_block,
          .read = states,
          .written = states + rows};
}

// Launches once for the plan's decode rows, and once for its longer runs.
template <typename Args>
void LaunchForRuns(Gpu& gpu, cuda::LaunchStatus (*kernel)(const Args&, cuda::Stream), Args args,
                   const DevicePlan& plan) {
  const cuda::RowRun* const runs = DataOf<cuda::RowRun>(plan.runs);
  if (plan.single_runs > 0) {
    args.runs = {runs, plan.single_runs, 1};
    Launch(gpu, kernel, args);
  }
  if (plan.long_runs > 0) {
    args.runs = {runs + plan.single_runs, plan.long_runs, plan.longest_run};
    Launch(gpu, kernel, args);
  }
}

}  // namespace

void CudaKernels::Convolve(const at::Tensor& x, const at::Tensor& taps, const StepPlan& plan,
                           const StateCache& cache, const at::Tensor& out) {
  const DevicePlan staged = Staged(plan);
  LaunchForRuns(gpu_, cuda::Convolve,
                {.states = StatesOf(cache, staged),
                 .x = RowsOf(x),
                 .taps = DataOf<float>(taps),
                 .out = RowsOf(out)},
                staged);
}

void CudaKernels::DeltaRule(const at::Tensor& qkv, const at::Tensor& controls,
                            const DeltaWeights& weights, const StepPlan& plan,
                            const StateCache& cache, const at::Tensor& out) {
  const DevicePlan staged = Staged(plan);
  LaunchForRuns(gpu_, cuda::DeltaRule,
                {.states = StatesOf(cache, staged),
                 .qkv = RowsOf(qkv),
                 .controls = DataOf<float>(controls),
                 .controls_stride = controls.stride(0),
                 .rates = DataOf<float>(weights.rates),
                 .step_biases = DataOf<float>(weights.step_biases),
                 .out = RowsOf(out)},
                staged);
}

}  // namespace loraplex
