#ifndef LORAPLEX_BACKENDS_GPU_GPU_RUNNER_H_
#define LORAPLEX_BACKENDS_GPU_GPU_RUNNER_H_

#include <memory>

#include "backends/gpu/step_graphs.h"

namespace loraplex {

// Queues each step and returns while the device runs it. Sampled tokens stay there for the next
// step. Steps within `limits` replay a graph where StepGraphs has one for them.
//
// When it ends, it logs how long those took and how long the device waited between them.
std::unique_ptr<StepRunner> NewGpuRunner(const GpuShard& shard, GraphLimits limits);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_GPU_RUNNER_H_
