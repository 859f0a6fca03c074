// The device's copies of the host data that kernels read: a plan's arrays, and adapters' records.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex {

// A plan's rows as attention's two launches take them.
struct RowRuns {
  // A sequence of several rows is cut into runs of at most `most_rows`.
  explicit RowRuns(const StepPlan& plan, int32_t most_rows = INT32_MAX);

  // The sequences of one row, and the runs of the others.
  std::vector<cuda::RowRun> singles;
  std::vector<cuda::RowRun> longer;
  // No run has more rows.
  int32_t longest = 1;
};

// Where a plan's rows lie in the KV cache.
struct DevicePlan {
  // It queues a copy to the device, and returns where that will be.
  using Upload = absl::FunctionRef<at::Tensor(std::span<const std::byte>)>;

  // The block tables are the last to be uploaded.
  DevicePlan(const StepPlan& plan, const RowRuns& row_runs, Upload upload);
  // This one has a run for each sequence, and a tensor of its own for each array.
  DevicePlan(const Gpu& gpu, const StepPlan& plan);

  // As in cuda::PagedKv.
  at::Tensor positions;
  at::Tensor first_blocks;
  at::Tensor block_tables;
  // The RowRuns, with the singles first. It is undefined if there are no others.
  at::Tensor runs;
  int32_t single_runs = 0;
  int32_t long_runs = 0;
  int32_t longest_run = 1;
};

// The largest rank that any of the records has, summed over its chain.
int32_t MaxRank(std::span<const LoraRecord> records);

// Queues a copy of the records, followed by those that they lead to, into memory from `allocate`.
at::Tensor UploadRecords(const Gpu& gpu, std::span<const LoraRecord> records,
                         absl::FunctionRef<at::Tensor(int64_t bytes)> allocate);
// The same into an ordinary tensor.
at::Tensor UploadRecords(const Gpu& gpu, std::span<const LoraRecord> records);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_
