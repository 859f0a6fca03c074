// The device's copies of the host data that kernels read: a plan's arrays, and adapters' records.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_STAGING_H_

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex {

// Where a plan's rows lie in the KV cache.
struct DevicePlan {
  // With room for so many rows and entries of block tables, and nothing in it.
  DevicePlan(const Gpu& gpu, int64_t rows, int64_t blocks);
  DevicePlan(const Gpu& gpu, const StepPlan& plan);

  // Queues the copies. The first three tensors keep their addresses.
  void Fill(const Gpu& gpu, const StepPlan& plan);

  // As in cuda::PagedKv.
  at::Tensor positions;
  at::Tensor first_blocks;
  at::Tensor block_tables;
  // A cuda::RowRun for each sequence, those of one row first. Undefined if all have one row.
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
