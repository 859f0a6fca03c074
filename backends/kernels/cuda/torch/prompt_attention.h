#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_PROMPT_ATTENTION_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_PROMPT_ATTENTION_H_

#include <vector>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/torch/gpu.h"
#include "backends/kernels/cuda/torch/staging.h"
#include "engine/step.h"

namespace loraplex {

// PromptAttention gives the long chunks of prompts to Gpu::Attend, which is faster on them than the
// paged kernel. It cuts them into bands, gathers their keys from the cache, and merges each band's
// parts. Its temporary memory does not grow with the context.
//
// A model uses three shapes of Gpu::Attend. A thread's first call with enough rows for a band has
// all three planned, whatever sequences those rows belong to. So a step of the largest size, run at
// start on the thread of all later steps, keeps requests from waiting for a plan. If the planning
// fails, that is logged and no rows are ever taken.
class PromptAttention {
 public:
  // `gpu` must outlive this.
  explicit PromptAttention(Gpu& gpu) : gpu_(gpu) {}

  // Does what Kernels::Attend does without a window, for the rows that it takes. If it takes any,
  // it replaces the runs of `staged` with those of the other rows. It cannot be captured, and it
  // takes no rows unless `staged` has one run for each sequence.
  void AttendToLongChunks(const at::Tensor& qkv, const StepPlan& plan, const cuda::PagedKv& kv,
                          float scale, const at::Tensor& out, DevicePlan& staged);

 private:
  void StageRuns(std::vector<cuda::RowRun> runs, DevicePlan& staged);

  Gpu& gpu_;
  // The last runs that were uploaded, which all layers of a step share.
  std::vector<cuda::RowRun> runs_;
  at::Tensor device_runs_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_PROMPT_ATTENTION_H_
