// These launches write and read the paged KV cache.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/records.h"

namespace loraplex::cuda {

// Returns how many heads a token has in the cache: those of its key, and then those of its value.
constexpr int32_t CachedHeads(const HeadShape& shape) {
  return static_cast<int32_t>(shape.latent > 0 ? shape.kv_heads : 2 * shape.kv_heads);
}

// A PagedKv is one layer's cache, and says where a step's rows lie in it.
struct PagedKv {
  HeadShape shape;
  // This is [blocks, block_heads, kKvBlockTokens, head_dim], at a multiple of 16 bytes. Slots that
  // were never written may hold anything.
  void* blocks = nullptr;
  // For each row, these have its position, and where its sequence's blocks start in `block_tables`.
  // No kernel follows the entry of a block that lies wholly behind the window of a run's first row.
  const int32_t* positions = nullptr;
  const int32_t* first_blocks = nullptr;
  const int32_t* block_tables = nullptr;
  // The blocks hold the NearestFloat8 of each value in `qkv` if this is set, and else the value.
  bool float8 = false;
  // In a wider store this is larger, and a block's heads past the CachedHeads belong to others.
  int32_t block_heads = CachedHeads(shape);
};

// RotateAndStore implements the method of Kernels with that name.
struct RotateArgs {
  PagedKv kv;
  int32_t rows = 0;
  Rows qkv;
  const float* bias = nullptr;
  // A row of `angles` holds `pairs` cosines and then as many sines.
  const float* angles = nullptr;
  int64_t angles_stride = 0;
  int32_t pairs = 0;
  // If this is not null, it has a factor for each row's queries.
  const float* query_scales = nullptr;
  int64_t query_scales_stride = 0;
  // A row of `qkv` has this many heads after its queries, which is 0 if it has only those.
  int32_t stored_heads = CachedHeads(kv.shape);
};

LaunchStatus RotateAndStore(const RotateArgs& args, Stream stream);

// A RowRun is rows of one sequence, at consecutive positions.
struct RowRun {
  int32_t first_row = 0;
  int32_t num_rows = 0;
};

// Attend implements Kernels::Attend for the rows of `runs`. A step with both decode rows and
// prefill chunks is fastest as two launches, one for each kind.
//
// 16-bit heads run on tensor cores, with long contexts split over blocks, if their values have up
// to 512 columns, their keys up to 128 more, and both sizes are multiples of 8 (of 16 over a Float8
// cache). All others take a slow general kernel.
struct AttendArgs {
  PagedKv kv;
  // If this is null, run i is row i alone.
  const RowRun* runs = nullptr;
  int32_t num_runs = 0;
  int32_t longest_run = 1;
  Rows qkv;
  // `window`, `scale` and `softcap` are those of a ScoreRule.
  int32_t window = 0;
  float scale = 1;
  Rows out;
  void* scratch = nullptr;
  int32_t* counters = nullptr;
  float softcap = 0;
  // If this is not null, it has a sink for each query head.
  const float* sinks = nullptr;
};

int64_t ScratchBytes(const AttendArgs& args);
LaunchStatus Attend(const AttendArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_H_
