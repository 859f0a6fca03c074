#ifndef LORAPLEX_BACKENDS_LAYERS_EXPERT_DISPATCH_H_
#define LORAPLEX_BACKENDS_LAYERS_EXPERT_DISPATCH_H_

#include <cstdint>
#include <span>
#include <vector>

#include "backends/models/slices.h"

namespace loraplex {

// Returns the tokens that `rank` routes when a mixture is data-parallel. Late ranks may get none.
Range TokenShare(int64_t tokens, int rank, int ranks);

// An ExpertDispatch says which (token, expert) pairs one rank sends and receives in the all-to-all.
struct ExpertDispatch {
  // These are in the order of sending, counted from the start of the rank's share.
  std::vector<int32_t> sent_pairs;
  std::vector<int32_t> sent_tokens;
  std::vector<int64_t> sent_counts;  // To each rank.
  // These are in the order of arrival, counted over all tokens.
  std::vector<int32_t> received_pairs;
  std::vector<int32_t> received_tokens;
  std::vector<int64_t> received_counts;  // From each rank.
};

// `picks` holds `top_k` experts for every token of the step. Rank r holds Split(experts, r, ranks).
ExpertDispatch PlanDispatch(std::span<const int32_t> picks, int64_t top_k, int64_t experts,
                            int rank, int ranks);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_EXPERT_DISPATCH_H_
