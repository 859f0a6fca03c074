#ifndef LORAPLEX_ENGINE_TOKEN_CONSTRAINT_H_
#define LORAPLEX_ENGINE_TOKEN_CONSTRAINT_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/step.h"

namespace loraplex {

// A TokenConstraint says which tokens one sequence may sample next. The engine gives it each new
// token in order, makes one call at a time, and makes none on the step thread. A call that takes
// long holds up only its own sequence.
//
// The engine also gives it drafted tokens, and takes back those that the model does not sample. It
// never gives it a stop token.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Returns the tokens that may follow `token`, which the last mask allowed. The first call has no
  // token. An error ends the sequence's submission, unless `token` is taken back.
  virtual absl::StatusOr<TokenMask> NextMask(std::optional<int32_t> token) = 0;

  // Takes back all but the first `tokens` tokens, as if they had never been given. They are at most
  // SpeculationOptions::kMostTokens, and the call that gave the last may have failed. The next call
  // is NextMask() with a token, which also reports any error of this one.
  virtual void Rewind(int32_t tokens) = 0;

  // Returns the likeliest tokens for the text that must come next, starting with the one that is
  // sampled under the last mask. The engine may ask after each NextMask() that succeeds. They are
  // only a draft, so they may be wrong or too few.
  virtual std::vector<int32_t> ForcedTokens() { return {}; }
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_TOKEN_CONSTRAINT_H_
