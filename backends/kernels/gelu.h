// GELU's tanh approximation is x * (1 + tanh(u)) / 2, where u = sqrt(2 / pi) * (x + 0.044715 x^3).
// The tuned kernels compute it as x * sigmoid(kGeluLinear * x + kGeluCubic * x^3), which is equal.

#ifndef LORAPLEX_BACKENDS_KERNELS_GELU_H_
#define LORAPLEX_BACKENDS_KERNELS_GELU_H_

namespace loraplex {

inline constexpr float kGeluLinear = 1.5957691216f;
inline constexpr float kGeluCubic = 0.044715f * kGeluLinear;

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_KERNELS_GELU_H_
