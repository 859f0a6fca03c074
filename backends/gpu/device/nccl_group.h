// These functions implement Gpu's two NCCL methods. They call NCCL directly: c10d's wrapper adds a
// stream and a watchdog thread that a captured step has no use for.

#ifndef LORAPLEX_BACKENDS_GPU_DEVICE_NCCL_GROUP_H_
#define LORAPLEX_BACKENDS_GPU_DEVICE_NCCL_GROUP_H_

#include <memory>

#include "backends/kernels/cuda/torch/gpu.h"
#include "cuda_runtime_api.h"

namespace loraplex {

Gpu::NcclId DrawNcclId();

// Joins on the calling thread's device. The group queues its work on `stream`.
std::unique_ptr<Group> JoinNcclGroup(const Gpu::NcclId& id, int rank, int size,
                                     cudaStream_t stream);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_DEVICE_NCCL_GROUP_H_
