// Kernels on a single row, as in the kernel interface. The caller spreads rows over threads.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_ROWWISE_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_ROWWISE_H_

#include <cstdint>
#include <span>

namespace loraplex::cpu {

void RmsNorm(const float* x, std::span<const float> weight, float epsilon, float* out);

// sum += addend
void AddRow(std::span<const float> addend, float* sum);

// Ties go to the lowest expert.
void Route(std::span<const float> logits, bool renormalize, std::span<int32_t> experts,
           float* weights);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_ROWWISE_H_
