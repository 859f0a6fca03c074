// These functions compare what a model needs with the memory that there is, before any weight is
// read. The system hands out pages only when they are first written, so without this a server would
// start and be killed later.

#ifndef LORAPLEX_BACKENDS_MEMORY_CHECK_H_
#define LORAPLEX_BACKENDS_MEMORY_CHECK_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "backends/peft/base_modules.h"
#include "backends/weights/checkpoint.h"

namespace loraplex {

// Returns a lower bound on the bytes of the loaded weights, on all ranks together. A weight that is
// not quantized has values of `value_bytes`. It is a double, since a config may name any sizes.
absl::StatusOr<double> LeastWeightBytes(const ExecutorOptions& options, const BaseModules& base,
                                        bool tied, const Checkpoint& checkpoint,
                                        int64_t value_bytes);

// Refuses a rank's share of `weight_bytes` if its device has less than that free.
absl::Status CheckDeviceMemory(const ExecutorOptions& rank_options, double weight_bytes,
                               int64_t free_bytes);

// Returns the bytes of a rank's KV cache on the CPU. A default size shrinks to half of what the
// weights leave. Weights, or a size from --kv_cache_bytes, that do not fit are refused.
absl::StatusOr<int64_t> FitKvCacheOnHost(const ExecutorOptions& rank_options, double weight_bytes);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MEMORY_CHECK_H_
