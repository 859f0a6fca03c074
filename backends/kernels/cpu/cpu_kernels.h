#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_CPU_KERNELS_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_CPU_KERNELS_H_

#include <memory>

#include "backends/kernels/kernels.h"

namespace loraplex {
namespace cpu {
class ThreadPool;
}

// Returns the tuned kernels, for the best instruction set of this CPU. `dtype` is float32, bfloat16
// or float16; activations are always float32. A row's bits depend on neither the other rows, the
// form of the adapters, nor `threads`. With `float8_kv`, their caches hold the NearestFloat8 of
// keys and values.
std::unique_ptr<Kernels> NewCpuKernels(at::ScalarType dtype, int threads, bool float8_kv = false);
// These run on the threads of `pool`, and keep their weights and adapters on its NUMA nodes.
std::unique_ptr<Kernels> NewCpuKernels(at::ScalarType dtype, std::shared_ptr<cpu::ThreadPool> pool,
                                       bool float8_kv);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_CPU_KERNELS_H_
