#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_DEVICE_SAMPLES_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_DEVICE_SAMPLES_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/kernels/cuda/torch/gpu.h"
#include "engine/step.h"

namespace loraplex {

// DeviceSamples does the work of Kernels::Sample in parts, none of which waits for the device. A
// caller calls Sample until all rows are covered, and then Download.
class DeviceSamples {
 public:
  // `rows` are some of the plan's head rows. `positions` and `tokens` are the plan's, on the
  // device, and the stand-ins must be resolved by the time that Sample's work runs.
  DeviceSamples(Gpu& gpu, std::span<const HeadRow> rows, const StepPlan& plan, at::Tensor positions,
                at::Tensor tokens);

  // Queues the sampling of the rows from number `first` on. It waits for the plan's masks, so a
  // caller queues the step's layers first.
  void Sample(int64_t first, const at::Tensor& logits);
  // Returns int32 on the device, which start with each row's token.
  const at::Tensor& tokens() const { return results_; }

  // Queues the results' way to the host, and returns what reads them once they are there.
  std::function<std::vector<HeadResult>()> Download() const;

 private:
  void UploadMasks();

  Gpu& gpu_;
  std::span<const HeadRow> rows_;
  at::Tensor positions_;
  at::Tensor step_tokens_;
  at::Tensor device_rows_;
  at::Tensor tallies_;
  // The plan's masks are here until they have been uploaded as the rows of `masks_`.
  std::shared_ptr<StepMasks> pending_masks_;
  at::Tensor masks_;
  int32_t mask_words_ = 0;
  int32_t top_stride_ = 0;
  // This says how many top log-probabilities each row gets.
  std::vector<int32_t> top_counts_;
  at::Tensor results_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_TORCH_DEVICE_SAMPLES_H_
