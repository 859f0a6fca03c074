// These launches treat each row on its own. Each implements the method of Kernels with its name.

#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_ROWWISE_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_ROWWISE_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"
#include "backends/kernels/records.h"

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

struct SumSquaresArgs {
  int32_t rows = 0;
  int32_t width = 0;
  Rows x;
  float* out = nullptr;
  int64_t out_stride = 0;
};

LaunchStatus SumSquares(const SumSquaresArgs& args, Stream stream);

struct RmsNormOfShareArgs {
  int32_t rows = 0;
  // `x` and the norm's weight have `width` of a row's `whole_width` columns.
  int32_t width = 0;
  int32_t whole_width = 0;
  Rows x;
  // The sum of squares of a rank's share of a row is at `rank * rank_stride + row * row_stride`.
  const float* squares = nullptr;
  int32_t ranks = 0;
  int64_t rank_stride = 0;
  int64_t row_stride = 0;
  RowNorm norm;
};

LaunchStatus RmsNormOfShare(const RmsNormOfShareArgs& args, Stream stream);

struct SoftCapArgs {
  int32_t rows = 0;
  int32_t width = 0;
  Rows logits;
  float cap = 0;
};

LaunchStatus SoftCap(const SoftCapArgs& args, Stream stream);

struct GateArgs {
  int32_t rows = 0;
  int32_t width = 0;
  Rows gates;
  Activation activation = Activation::kSigmoid;
  Rows x;
};

LaunchStatus Gate(const GateArgs& args, Stream stream);

// Sigmoid scores, a scale or a vector limit a router to this many experts.
inline constexpr int kMaxRankedExperts = 2048;

// Among equal scores, the lowest expert or group comes first.
struct RouteArgs {
  int32_t rows = 0;
  int32_t num_experts = 0;
  int32_t top_k = 0;
  RouteRule rule;
  const float* logits = nullptr;
  int64_t logits_stride = 0;
  int32_t* experts = nullptr;
  int64_t experts_stride = 0;
  float* weights = nullptr;
  int64_t weights_stride = 0;
  // These are the RouteVectors, or null.
  const float* choice_bias = nullptr;
  const float* scales = nullptr;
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
