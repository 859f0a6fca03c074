#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_SAMPLING_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_SAMPLING_H_

#include <cstdint>
#include <span>

#include "engine/step.h"

namespace loraplex::cpu {

// Samples or scores one row of logits. A filter keeps every token that ties with its last one.
HeadResult SampleRow(std::span<const float> logits, const HeadRow& row, const StepPlan& plan,
                     int32_t own_token);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_SAMPLING_H_
