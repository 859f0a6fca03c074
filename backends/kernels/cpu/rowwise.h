// These functions do for a single row what the methods of Kernels with their names do for a matrix.
// The caller spreads rows over threads.

#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_ROWWISE_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_ROWWISE_H_

#include <span>

#include "backends/kernels/records.h"

namespace loraplex::cpu {

float SumSquares(std::span<const float> x);

// Writes x / sqrt(mean_square + epsilon) * weight to `out`, which may be `x`. This is the second
// half of RmsNorm, for a caller that holds only some of the row.
void DivideByRms(const float* x, float mean_square, std::span<const float> weight, float epsilon,
                 float* out);

void RmsNorm(const float* x, std::span<const float> weight, float epsilon, float* out);

// Each logit is capped on its own, so `logits` may be any piece of a row.
void SoftCap(std::span<float> logits, float cap);

// Adds `addend` to `sum`, element by element.
void AddRow(std::span<const float> addend, float* sum);

// Each element is gated on its own, so `gates` may be any piece of a row.
void Gate(std::span<const float> gates, Activation activation, float* x);

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_ROWWISE_H_
