#ifndef LORAPLEX_ENGINE_MASK_JOB_H_
#define LORAPLEX_ENGINE_MASK_JOB_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/step.h"
#include "engine/token_constraint.h"

namespace loraplex {

class MaskJob;

// A MaskCall says which mask of a sequence is wanted.
struct MaskCall {
  // The mask follows this many new tokens, the last of which is `token`.
  int32_t tokens = 0;
  std::optional<int32_t> token;
  // A drafted token follows that of the call before, and gets no mask unless that one's allows it.
  bool is_drafted = false;
};

// A MaskQueue runs the jobs of one constraint in order and one at a time, whichever threads come
// for them. It rewinds the constraint where a job leaves a draft. Thread-safe.
class MaskQueue {
 public:
  // With `finds_forced`, each job also asks for TokenConstraint::ForcedTokens().
  MaskQueue(std::shared_ptr<TokenConstraint> constraint, bool finds_forced)
      : constraint_(std::move(constraint)), finds_forced_(finds_forced) {}

 private:
  friend class MaskJob;

  void Add(std::weak_ptr<MaskJob> job);
  // Runs the jobs that wait, unless another thread is doing so.
  void Drain();
  void Run(MaskJob& job);

  const std::shared_ptr<TokenConstraint> constraint_;
  const bool finds_forced_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<MaskJob>> waiting_;
  bool is_draining_ = false;
  // Only the thread that drains touches these two. The constraint has been given so many tokens,
  // and a drafted one may follow if it is in this mask.
  int32_t given_ = 0;
  TokenMask allowed_;
};

// A MaskJob is the work of finding one mask of one sequence. A plan may name the job before the
// token that the mask depends on is known. The Batcher then either starts the job with that token,
// after which some thread runs it, or drops it. Thread-safe.
class MaskJob : public std::enable_shared_from_this<MaskJob> {
 public:
  using Clock = std::chrono::steady_clock;

  // Puts the job at the end of `queue`. It is `urgent` if a step may wait for it.
  void Start(const std::shared_ptr<MaskQueue>& queue, const MaskCall& call, bool urgent);

  // Runs the queue's jobs that have not been dropped, or leaves them to a thread that is at it.
  void Run();

  // Gives up a job whose mask is no longer wanted, so that no step waits for it.
  void Drop();

  // Returns the mask or the constraint's error, once the job has run. A dropped job has a null
  // mask.
  std::optional<absl::StatusOr<TokenMask>> result() const;

  // Start() sets the first two. The others may be read once the job has a result.
  const MaskCall& call() const { return call_; }
  bool urgent() const { return urgent_; }
  Clock::duration run_time() const { return run_time_; }
  const std::vector<int32_t>& forced_tokens() const { return forced_tokens_; }

  // Blocks until the job has been started or dropped.
  void AwaitStart() const;

  // Blocks until the job has run or `deadline` has come. Returns the mask, or null if there is
  // none.
  TokenMask AwaitMask(Clock::time_point deadline) const;

 private:
  friend class MaskQueue;

  void Finish(absl::StatusOr<TokenMask> mask, std::vector<int32_t> forced_tokens,
              Clock::duration run_time);

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  bool started_ = false;
  bool urgent_ = false;
  std::shared_ptr<MaskQueue> queue_;
  MaskCall call_;
  Clock::duration run_time_{};
  std::vector<int32_t> forced_tokens_;
  std::optional<absl::StatusOr<TokenMask>> result_;
};

// JobMasks are the masks of a step, as the results of their jobs. A mask that is not there within
// `patience` is left out, so that one slow constraint cannot hold up a batch. That time begins when
// the masks are first needed and all the jobs have been started.
class JobMasks final : public StepMasks {
 public:
  explicit JobMasks(MaskJob::Clock::duration patience) : patience_(patience) {}

  // Returns the job's HeadRow::mask. It must not be called once the plan has been submitted.
  int32_t Add(std::shared_ptr<const MaskJob> job);

  const std::vector<TokenMask>& Wait() override;

 private:
  const MaskJob::Clock::duration patience_;
  std::vector<std::shared_ptr<const MaskJob>> jobs_;
  std::once_flag collected_;
  std::vector<TokenMask> masks_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_MASK_JOB_H_
