// Tests of what only the CUDA kernels do.

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randn.h"
#include "backends/kernels/cuda/torch/cuda_kernels.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/testing/kernels_fixture.h"

namespace loraplex {
namespace {

TEST(CudaGraphTest, AReplayFollowsEachGroupsNewTable) {
  if (Gpu::Count() == 0) GTEST_SKIP() << "no GPU";
  constexpr HeadShape kShape{1, 1, 16};
  const std::unique_ptr<Gpu> gpu = Gpu::Open(0);
  gpu->Bind(Gpu::Stream::kMain);
  CudaKernels kernels(*gpu, at::kFloat, /*side_stream=*/false);
  const at::Tensor blocks = PoisonedStore(kernels, 8, kernels.KvBlockBytes(kShape));
  // Queries and keys stay zero, so attention is the mean of the values that it sees.
  const at::Tensor qkv = gpu->Empty({2, 2, 48}, at::kFloat).zero_(), values = qkv.narrow(2, 32, 16);
  const at::Tensor out = gpu->Empty({2, 2, 16}, at::kFloat),
                   squares = gpu->Empty({2, 1}, at::kFloat);
  const at::Tensor weight = gpu->Empty({16}, at::kFloat).fill_(1),
                   angles = gpu->Empty({2, 0}, at::kFloat);
  StepPlan plan{
      .positions = {0, 0}, .sequences = {{0, 1, 0}, {1, 1, 1}}, .block_tables = {{0, 1}, {2, 3}}};
  DevicePlan staged(*gpu, /*rows=*/5, /*groups=*/2, /*blocks_per_group=*/9);
  staged.Fill(*gpu, plan);
  const CudaKernels::PlanScope scope(kernels, plan, staged);
  const std::unique_ptr<Gpu::Graph> graph = gpu->Capture([&] {
    for (const int32_t group : {0, 1}) {
      const KvCache cache{kShape, blocks, group};
      kernels.RotateAndStore(qkv[group], {}, {angles}, plan, cache);
      kernels.Attend(qkv[group], plan, cache, {.window = 2}, {}, out[group]);
      kernels.SumSquares(out[group], squares);
      kernels.RmsNormOfShare(out[group], squares.t(), /*whole_width=*/32, weight, 0.25);
      kernels.SoftCap(out[group], 2);
    }
  });

  // Both sequences reach their second block, and then the first falls behind the window.
  at::Generator generator = at::detail::createCPUGenerator(7);
  at::Tensor before;
  plan.sequences[1].first_block = 2;
  plan.block_tables = {{0, 1, 2, 3}, {7, 6, 5, 4}};
  for (int32_t position = 0; position <= kKvBlockTokens + 1; ++position) {
    if (position > kKvBlockTokens) {
      plan.block_tables = {{kNoBlock, 1, kNoBlock, 3}, {kNoBlock, 6, kNoBlock, 4}};
    }
    plan.positions = {position, position};
    staged.Fill(*gpu, plan);
    const at::Tensor fresh = Exact(at::randn(values.sizes(), generator));
    values.copy_(fresh);
    graph->Replay();
    const at::Tensor mean = position == 0 ? fresh : fresh.add(before).div(2);
    const at::Tensor unit = mean.div(mean.square().sum(2, true).div(32).add(0.25).sqrt());
    EXPECT_TRUE(Exact(out.cpu()).allclose(unit.div(2).tanh().mul(2), 0, 1e-5)) << position;
    before = fresh;
  }
}

}  // namespace
}  // namespace loraplex
