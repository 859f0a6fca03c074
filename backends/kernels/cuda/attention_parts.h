// The kernels around an attention that reads contiguous keys: one takes them out of the paged
// cache, and one joins what the same queries gave over several stretches of them.
//
// Both need heads whose columns are a multiple of 8.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_PARTS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_PARTS_H_

#include <cstdint>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/launch.h"

namespace loraplex::cuda {

// GatherKv copies `count` positions from `first` on, of the sequence that has the step's row `row`.
// Positions from `end` on come out as zeros. `first` and `count` are multiples of kKvBlockTokens.
struct GatherKvArgs {
  PagedKv kv;
  int32_t row = 0;
  int32_t first = 0;
  int32_t count = 0;
  int32_t end = 0;
  // Both have the model's type, and a row holds all KV heads of a position.
  Rows keys;
  Rows values;
};

LaunchStatus GatherKv(const GatherKvArgs& args, Stream stream);

// A part is the attention of some rows over some of their keys.
struct AttentionPart {
  Rows values;
  // The natural logarithm of the sum of e^score, at [head * head_stride + row].
  float* log_totals = nullptr;
  int64_t head_stride = 0;
};

inline constexpr int kMostAttentionParts = 8;

// MergeParts writes the attention over the keys of all the parts, which have none in common.
struct MergePartsArgs {
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t head_dim = 0;
  int32_t num_parts = 0;
  AttentionPart parts[kMostAttentionParts];
  // It shares no memory with the parts, and its `log_totals` may be null.
  AttentionPart out;
};

LaunchStatus MergeParts(const MergePartsArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_PARTS_H_
