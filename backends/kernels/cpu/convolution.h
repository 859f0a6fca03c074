#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_CONVOLUTION_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_CONVOLUTION_H_

#include "backends/kernels/cpu/paged_states.h"
#include "backends/kernels/cpu/thread_pool.h"

namespace loraplex::cpu {

// Does what Kernels::Convolve does.
void Convolve(const Rows<float>& x, const Rows<float>& taps, const StepPlan& plan,
              const PagedStates& cache, const Rows<float>& out, ThreadPool& pool);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_CONVOLUTION_H_
