// The kernels that write and read the paged KV cache.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/records.h"

namespace loraplex::cuda {

// One layer's cache, and where a step's rows lie in it.
struct PagedKv {
  HeadShape shape;
  // [blocks, 2 (k, v), kv_heads, kKvBlockTokens, head_dim], at a multiple of 16 bytes. Slots that
  // were never written may hold anything.
  void* blocks = nullptr;
  // For each row: its position, and where its sequence's blocks start in `block_tables`.
  const int32_t* positions = nullptr;
  const int32_t* first_blocks = nullptr;
  const int32_t* block_tables = nullptr;
  // The blocks hold the NearestFloat8 of each value in `qkv` if this is set, and else the value.
  bool float8 = false;
};

// As Kernels::RotateAndStore.
struct RotateArgs {
  PagedKv kv;
  int32_t rows = 0;
  Rows qkv;
  const float* bias = nullptr;
  const float* angles = nullptr;
  int64_t angles_stride = 0;
};

LaunchStatus RotateAndStore(const RotateArgs& args, Stream stream);

// Rows of one sequence, at consecutive positions.
struct RowRun {
  int32_t first_row = 0;
  int32_t num_rows = 0;
};

// As Kernels::Attend, for the rows of `runs`. A step with both decode rows and prefill chunks is
// fastest as two launches, one for each kind.
//
// 16-bit heads of up to 128 columns, in multiples of 8 (of 16 over a Float8 cache), run on tensor
// cores, with long contexts split over blocks. All others take a slow general kernel.
struct AttendArgs {
  PagedKv kv;
  // Null: run i is row i alone.
  const RowRun* runs = nullptr;
  int32_t num_runs = 0;
  int32_t longest_run = 1;
  Rows qkv;
  int32_t window = 0;
  float scale = 1;
  Rows out;
  void* scratch = nullptr;
  int32_t* counters = nullptr;
};

int64_t ScratchBytes(const AttendArgs& args);
LaunchStatus Attend(const AttendArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_ATTENTION_H_
