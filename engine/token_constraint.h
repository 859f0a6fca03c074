#ifndef LORAPLEX_ENGINE_TOKEN_CONSTRAINT_H_
#define LORAPLEX_ENGINE_TOKEN_CONSTRAINT_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "engine/step.h"

namespace loraplex {

// A TokenConstraint says which tokens one sequence may sample next. The engine calls it once for
// each new token, in order and one call at a time, and never on the step thread. A call that takes
// long holds up only its own sequence.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Returns the tokens that may follow `token`, which the last mask allowed. The first call has no
  // token. An error ends the sequence's submission.
  virtual absl::StatusOr<TokenMask> NextMask(std::optional<int32_t> token) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_TOKEN_CONSTRAINT_H_
