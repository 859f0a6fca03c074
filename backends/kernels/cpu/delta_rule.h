#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_DELTA_RULE_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_DELTA_RULE_H_

#include "backends/kernels/cpu/paged_states.h"
#include "backends/kernels/cpu/thread_pool.h"

namespace loraplex::cpu {

// DeltaControls view the `controls` of Kernels::DeltaRule and its DeltaWeights.
struct DeltaControls {
  Rows<float> rows;
  const float* rates = nullptr;
  const float* step_biases = nullptr;
};

// Does what Kernels::DeltaRule does. Every row goes through the same operations on the same float32
// matrix that a state holds, so the bits do not depend on where a sequence was cut.
void DeltaRule(const Rows<float>& qkv, const DeltaControls& controls, const StepPlan& plan,
               const PagedStates& cache, const Rows<float>& out, ThreadPool& pool);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_DELTA_RULE_H_
