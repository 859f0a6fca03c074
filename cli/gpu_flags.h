#ifndef LORAPLEX_CLI_GPU_FLAGS_H_
#define LORAPLEX_CLI_GPU_FLAGS_H_

#include <cstdint>

#include "absl/flags/declare.h"
#include "backends/executor_options.h"
#include "cli/byte_size.h"

ABSL_DECLARE_FLAG(loraplex::ByteSize, adapter_device_bytes);
ABSL_DECLARE_FLAG(double, gpu_memory_utilization);
ABSL_DECLARE_FLAG(int32_t, cuda_graph_batch);
ABSL_DECLARE_FLAG(bool, cuda_side_stream);

namespace loraplex {

GpuOptions GpuOptionsFromFlags();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_GPU_FLAGS_H_
