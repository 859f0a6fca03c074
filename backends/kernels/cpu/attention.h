// RoPE and paged attention, as in the kernel interface.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_ATTENTION_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_ATTENTION_H_

#include <cstdint>

#include "backends/kernels/cpu/rows.h"
#include "backends/kernels/cpu/thread_pool.h"
#include "backends/kernels/records.h"
#include "engine/step.h"

namespace loraplex::cpu {

// For each block and KV head: the keys packed as a matrix [tokens, head_dim], then the values
// packed as [head_dim, tokens]. Both products of attention are then those of a linear layer.
struct PagedKv {
  DType dtype = DType::kFloat32;
  HeadShape shape;
  void* data = nullptr;
  // If this is set, the elements are Float8 and not of `dtype`.
  bool float8 = false;
};

int64_t KvBlockBytes(DType dtype, const HeadShape& shape, bool float8);

void RotateAndStore(const Rows<float>& qkv, const float* bias, const Rows<float>& angles,
                    const StepPlan& plan, const PagedKv& cache, ThreadPool& pool);

void Attend(const Rows<float>& qkv, const StepPlan& plan, const PagedKv& cache, int64_t window,
            float scale, const Rows<float>& out, ThreadPool& pool);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_ATTENTION_H_
