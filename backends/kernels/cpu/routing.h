#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_ROUTING_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_ROUTING_H_

#include <cstdint>
#include <span>

#include "backends/kernels/records.h"

namespace loraplex::cpu {

// A Router holds a RouteRule, and views its RouteVectors (kernels.h).
struct Router {
  RouteRule rule;
  const float* choice_bias = nullptr;
  const float* scales = nullptr;
};

// Does for a single row what Kernels::Route does. Ties go to the lowest group or expert.
void Route(std::span<const float> logits, const Router& router, std::span<int32_t> experts,
           float* weights);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_ROUTING_H_
