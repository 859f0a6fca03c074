// Addresses in a PagedKv.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CACHE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CACHE_H_

#include <cstdint>

#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/values.h"

namespace loraplex::cuda {

inline constexpr int kKeys = kKvBlockTokens;
// The largest score before any key is seen.
inline constexpr float kLeastScore = -3e38f;

// The cache as a matrix with a row for each head of each key and value.
LORAPLEX_DEVICE Rows CacheRows(const PagedKv& kv, DType type) {
  return {kv.blocks, kv.shape.head_dim, type};
}

// The row of a block's first slot. The heads of values follow those of keys.
LORAPLEX_DEVICE int64_t FirstCacheRow(const PagedKv& kv, int block, int head) {
  return (block * 2 * kv.shape.kv_heads + head) * kKeys;
}

// The row of a position in the sequence that has the step's row `row`.
LORAPLEX_DEVICE int64_t CacheRow(const PagedKv& kv, int row, int position, int head) {
  const int block = kv.block_tables[kv.first_blocks[row] + position / kKeys];
  return FirstCacheRow(kv, block, head) + position % kKeys;
}

LORAPLEX_DEVICE RowRun RunAt(const AttendArgs& args, int index) {
  return args.runs != nullptr ? args.runs[index] : RowRun{index, 1};
}

// The first position that a query sees.
LORAPLEX_DEVICE int FirstSeen(const AttendArgs& args, int position) {
  return args.window > 0 ? Max(0, position - args.window + 1) : 0;
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_KV_CACHE_H_
