#ifndef LORAPLEX_ENGINE_MASK_CHAIN_H_
#define LORAPLEX_ENGINE_MASK_CHAIN_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/mask_job.h"
#include "engine/token_constraint.h"

namespace loraplex {

// A MaskChain follows the masks of one sequence, each of which depends on the token before it.
//
// At first the sequence is planned ahead as any other is, and its masks reach their steps in time.
// If one does not, that step's token is void. The sequence then lags: it is planned only when its
// token is known and its mask is there, so no step waits for it. It stops lagging once a mask has
// been quick to find. Not thread-safe.
class MaskChain {
 public:
  using Jobs = std::vector<std::shared_ptr<MaskJob>>;

  static constexpr std::chrono::milliseconds kQuickMask{1};

  // The constraint holds for the first `tokens` new tokens, which are at least one. This and Take()
  // append the job that they start to `started`.
  MaskChain(std::shared_ptr<TokenConstraint> constraint, int32_t tokens, Jobs& started);
  MaskChain(const MaskChain&) = delete;
  ~MaskChain();

  // Returns the job for the token that is being planned, or null if that is past the constraint.
  std::shared_ptr<const MaskJob> Plan();

  // Takes the oldest planned token, which was sampled under its mask.
  void Take(int32_t token, Jobs& started);

  // Forgets the planned tokens, because the oldest was sampled without its mask.
  void GiveBack();

  // Returns whether the next token may be planned now, or else the constraint's error.
  absl::StatusOr<bool> IsReady() const;

 private:
  void StartJob(std::optional<int32_t> token, Jobs& started);

  const std::shared_ptr<TokenConstraint> constraint_;
  // This counts the constrained tokens that have not been taken.
  int32_t tokens_left_;
  // This counts the tokens that have been planned and not taken. They are at most two.
  int32_t planned_ = 0;
  // The first job is for the oldest token that has not been taken, and has been started. The second
  // is for the one after it, if that has been planned.
  std::shared_ptr<MaskJob> current_;
  std::shared_ptr<MaskJob> next_;
  bool lags_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_MASK_CHAIN_H_
