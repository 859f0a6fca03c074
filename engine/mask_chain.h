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
// been quick to find.
//
// A drafted token is known when it is planned, so the job for the mask after it starts at once.
// Not thread-safe.
class MaskChain {
 public:
  using Jobs = std::vector<std::shared_ptr<MaskJob>>;

  static constexpr std::chrono::milliseconds kQuickMask{1};

  // The constraint holds for the first `tokens` new tokens, which are at least one. This, Plan()
  // and Take() append the job that they start to `started`. `finds_forced` is as in MaskQueue.
  MaskChain(std::shared_ptr<TokenConstraint> constraint, int32_t tokens, bool finds_forced,
            Jobs& started);
  MaskChain(const MaskChain&) = delete;
  ~MaskChain();

  // Returns the job for the token that is being planned, or null if that is past the constraint.
  // `drafted` is the token before it, if that is from a draft.
  std::shared_ptr<const MaskJob> Plan(std::optional<int32_t> drafted, Jobs& started);

  // Takes the oldest planned token, which was sampled under its mask. If another was drafted in its
  // place, the planned tokens after it are forgotten.
  void Take(int32_t token, Jobs& started);

  // Forgets the planned tokens, because the oldest was sampled without its mask.
  void GiveBack();

  // Returns whether the next token may be planned now, or else the constraint's error.
  absl::StatusOr<bool> IsReady() const;

  // Returns whether the masks come quickly enough for a step to need several.
  bool MayDraft() const { return tokens_left_ == 0 || (was_quick_ && !lags_); }

  // Returns the forced text that starts with the oldest token that has not been taken. It waits for
  // that token's job, and returns nothing if that has not run by `deadline`.
  std::vector<int32_t> ForcedTokens(MaskJob::Clock::time_point deadline) const;

 private:
  void Start(const std::shared_ptr<MaskJob>& job, const MaskCall& call, Jobs& started);
  void DropAllBut(size_t first_jobs);

  const std::shared_ptr<MaskQueue> queue_;
  // These count the constrained tokens that have been taken, and those that have not.
  int32_t taken_ = 0;
  int32_t tokens_left_;
  // This counts the tokens that have been planned and not taken.
  int32_t planned_ = 0;
  // The first job is for the oldest token that has not been taken, and has been started. The others
  // are for the planned ones after it.
  Jobs jobs_;
  bool lags_ = false;
  // This is about the mask of the last token that was taken.
  bool was_quick_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_MASK_CHAIN_H_
