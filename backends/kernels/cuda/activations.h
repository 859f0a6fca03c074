// These are the activations that both the epilogue and Gate apply.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ACTIVATIONS_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ACTIVATIONS_H_

#include "backends/kernels/cuda/values.h"
#include "backends/kernels/gelu.h"

namespace loraplex::cuda {

LORAPLEX_DEVICE float Sigmoid(float x) { return QuickInverse(1 + QuickExp2(-kLog2E * x)); }

// Multiplies `y` by the GELU of `gate`, or else by its SiLU.
LORAPLEX_DEVICE void ApplyGate(const Octet& gate, bool gelu, Octet& y) {
  Octet logits = gate;
  if (gelu) {
    LORAPLEX_UNROLL
    for (float& x : logits.at) x *= kGeluLinear + kGeluCubic * x * x;
  }
  LORAPLEX_UNROLL
  for (int j = 0; j < kOctet; ++j) y.at[j] *= gate.at[j] * Sigmoid(logits.at[j]);
}

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_ACTIVATIONS_H_
