#ifndef LORAPLEX_ENGINE_TOKEN_TALLIES_H_
#define LORAPLEX_ENGINE_TOKEN_TALLIES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/step.h"
#include "engine/submission.h"

namespace loraplex {

// TokenTallies keeps what one sequence's penalties and logit bias need to know of its tokens. Each
// token is counted once, so a step costs only a copy of the tallies.
class TokenTallies {
 public:
  // Gives `head` its tallies, at the end of the plan's. `tokens` and then `drafted` are the
  // sequence's up to the head row's own. That one alone may be a stand-in, if nothing is drafted.
  // Drafted tokens count only for this row.
  void AddTo(const SequenceRequest& request, std::span<const int32_t> tokens, int32_t prompt_tokens,
             std::span<const int32_t> drafted, HeadRow& head, StepPlan& plan);

 private:
  TokenTally& Of(int32_t token);

  std::vector<TokenTally> tallies_;
  absl::flat_hash_map<int32_t, size_t> places_;
  int32_t counted_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_TOKEN_TALLIES_H_
