// Staging copies to the device the host data that kernels read: a plan's arrays, and adapters'
// records.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex {

// A DevicePlan tells kernels where a plan's rows lie in the KV cache, and which recurrent states
// they read and write. One that is filled again for each step can serve a graph, since a graph
// keeps the addresses that it captured.
struct DevicePlan {
  // Makes room for plans of up to `rows` rows, `groups` block tables of up to `blocks_per_group`
  // entries each, and `state_blocks` entries of StepPlan::state_blocks. The result holds nothing
  // until it is filled.
  DevicePlan(const Gpu& gpu, int64_t rows, int64_t groups, int64_t blocks_per_group,
             int64_t state_blocks = 0);
  // Makes just enough room for `plan`, and fills it.
  DevicePlan(const Gpu& gpu, const StepPlan& plan);

  // Queues one copy to each tensor, however many groups there are. All but `runs` keep their
  // addresses.
  void Fill(const Gpu& gpu, const StepPlan& plan);

  // This has each row's position.
  at::Tensor positions;
  // This is [groups, rows], and says where in `block_tables` each row's sequence starts for each
  // cache group.
  at::Tensor first_blocks;
  // The plan's tables lie here one after another, with no gaps.
  at::Tensor block_tables;
  // This has the state that each row's sequence reads, then the one that each row writes, and then
  // the plan's state_blocks. The first two are as long as `positions`. It is undefined if there is
  // no room for states.
  at::Tensor states;
  // This has a cuda::RowRun for each sequence: first the `single_runs` of one row, and then the
  // `long_runs`. It is undefined if there are no long ones.
  at::Tensor runs;
  int32_t single_runs = 0;
  int32_t long_runs = 0;
  int32_t longest_run = 1;
};

// Returns the largest rank that any of the records has, summed over its chain.
int32_t MaxRank(std::span<const LoraRecord> records);

// Queues a copy of the records, followed by those that they lead to, into memory from `allocate`.
at::Tensor UploadRecords(const Gpu& gpu, std::span<const LoraRecord> records,
                         absl::FunctionRef<at::Tensor(int64_t bytes)> allocate);
// Queues the same copy into an ordinary tensor.
at::Tensor UploadRecords(const Gpu& gpu, std::span<const LoraRecord> records);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_
