// These functions write and read the paged KV cache, as the methods of Kernels with their names do.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_ATTENTION_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_ATTENTION_H_

#include <cstdint>

#include "backends/kernels/cpu/rows.h"
#include "backends/kernels/cpu/thread_pool.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex::cpu {

// A PagedKv is one layer's cache. For each block and KV head, it holds the keys packed as a matrix
// [tokens, head_dim], then the values packed as [head_dim, tokens]. Both products of attention are
// then those of a linear layer. With HeadShape::latent it holds only the keys.
struct PagedKv {
  DType dtype = DType::kFloat32;
  HeadShape shape;
  Rows<uint8_t> blocks;
  // If this is set, the elements are Float8 and not of `dtype`.
  bool float8 = false;
  // This is the index of the layer's table in StepPlan::block_tables.
  int32_t group = 0;
};

// A RowRotation views the two tensors of a Rotation (kernels.h).
struct RowRotation {
  Rows<float> angles;
  Rows<float> query_scales;
};

int64_t KvBlockBytes(DType dtype, const HeadShape& shape, bool float8);

void RotateAndStore(const Rows<float>& qkv, const float* bias, const RowRotation& rotation,
                    const StepPlan& plan, const PagedKv& cache, ThreadPool& pool);

// `sinks` may be null. A thread's scratch memory stays near 16 MiB for any number of heads.
void Attend(const Rows<float>& qkv, const StepPlan& plan, const PagedKv& cache,
            const ScoreRule& rule, const float* sinks, const Rows<float>& out, ThreadPool& pool);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_ATTENTION_H_
