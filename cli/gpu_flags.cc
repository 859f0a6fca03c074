#include "cli/gpu_flags.h"

#include "absl/flags/flag.h"

ABSL_FLAG(loraplex::ByteSize, adapter_device_bytes, {loraplex::GpuOptions().adapter_bytes},
          "GPU memory for the adapters in use. 0 is a share of the free memory.");
ABSL_FLAG(double, gpu_memory_utilization, 1,
          "The share of each GPU's memory that this server may take, as far as it is free.");
ABSL_FLAG(int32_t, cuda_graph_batch, loraplex::GpuOptions().max_graph_batch,
          "The most rows in a decode step that replays a CUDA graph. 0 turns graphs off.");
ABSL_FLAG(bool, cuda_side_stream, loraplex::GpuOptions().side_stream,
          "Runs LoRA's shrink beside the base GEMM. --nocuda_side_stream turns it off.");

namespace loraplex {

GpuOptions GpuOptionsFromFlags() {
  return {.adapter_bytes = absl::GetFlag(FLAGS_adapter_device_bytes).bytes,
          .max_graph_batch = absl::GetFlag(FLAGS_cuda_graph_batch),
          .side_stream = absl::GetFlag(FLAGS_cuda_side_stream),
          .memory_share = absl::GetFlag(FLAGS_gpu_memory_utilization)};
}

}  // namespace loraplex
