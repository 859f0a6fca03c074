// The kernels that treat each row on its own. Each is as the method of Kernels with its name.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ROWWISE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ROWWISE_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"

namespace loraplex::cuda {

struct RmsNormArgs {
  int32_t rows = 0;
  // A row is `runs` runs of `width` columns.
  int32_t runs = 1;
  int32_t width = 0;
  Rows x;
  RowNorm norm;
};

LaunchStatus RmsNorm(const RmsNormArgs& args, Stream stream);

// Among equal logits, the lowest expert comes first.
struct RouteArgs {
  int32_t rows = 0;
  int32_t num_experts = 0;
  int32_t top_k = 0;
  bool renormalize = false;
  const float* logits = nullptr;
  int64_t logits_stride = 0;
  int32_t* experts = nullptr;
  int64_t experts_stride = 0;
  float* weights = nullptr;
  int64_t weights_stride = 0;
};

LaunchStatus Route(const RouteArgs& args, Stream stream);

struct SumPairsArgs {
  int32_t tokens = 0;
  int32_t slots = 0;
  int32_t width = 0;
  Rows pairs;
  bool accumulate = false;
  Rows out;
};

LaunchStatus SumPairs(const SumPairsArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_ROWWISE_H_
