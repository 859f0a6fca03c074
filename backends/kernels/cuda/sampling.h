#ifndef LORAPLEX_BACKENDS_KERNELS_CUDA_SAMPLING_H_
#define LORAPLEX_BACKENDS_KERNELS_CUDA_SAMPLING_H_

#include <cstdint>

#include "backends/kernels/cuda/launch.h"
#include "engine/step.h"

namespace loraplex::cuda {

// A RowScore is a HeadResult without its token and its top log-probabilities.
struct RowScore {
  int32_t finite = 0;
  // This is set if the row asks for any log-probability.
  float logprob = 0;
};

// Sample implements Kernels::Sample, with device copies of the plan's arrays.
struct SampleArgs {
  int32_t rows = 0;
  int32_t vocabulary = 0;
  const float* logits = nullptr;
  int64_t logits_stride = 0;
  const HeadRow* head_rows = nullptr;
  // These two are indexed by HeadRow::row. `step_tokens` has its stand-ins resolved.
  const int32_t* positions = nullptr;
  const int32_t* step_tokens = nullptr;
  const TokenTally* tallies = nullptr;
  // This is room for [rows, vocabulary] logits. It may be null if no row has tallies,
  // tally_own_token or a mask.
  float* tallied = nullptr;

  // The next four are results. Each row gets a token and a score. Tokens are always within the
  // vocabulary.
  int32_t* tokens = nullptr;
  RowScore* scores = nullptr;
  // This is [rows, top_stride]. A finite row gets min(top_logprobs, top_stride, vocabulary)
  // entries.
  TokenLogprob* top = nullptr;
  int32_t top_stride = 0;

  // Each HeadRow::mask names `mask_words` of these words, which are laid out as in TokenBits.
  const uint32_t* masks = nullptr;
  int32_t mask_words = 0;
};

LaunchStatus Sample(const SampleArgs& args, Stream stream);

// ResolveStandIns copies `tokens` to `out`, and replaces each StandInToken by its entry of
// `sampled`. `out` may be `tokens`.
struct ResolveArgs {
  int32_t count = 0;
  const int32_t* tokens = nullptr;
  const int32_t* sampled = nullptr;
  int32_t* out = nullptr;
};

LaunchStatus ResolveStandIns(const ResolveArgs& args, Stream stream);

}  // namespace loraplex::cuda

#endif  // LORAPLEX_BACKENDS_KERNELS_CUDA_SAMPLING_H_
