#ifndef LORAPLEX_ENGINE_MASK_JOB_H_
#define LORAPLEX_ENGINE_MASK_JOB_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/step.h"
#include "engine/token_constraint.h"

namespace loraplex {

// A MaskJob is the work of finding one mask of one sequence. A plan may name the job before the
// token that the mask depends on is known. The Batcher then either starts the job with that token,
// after which some thread runs it, or drops it. Thread-safe.
class MaskJob {
 public:
  using Clock = std::chrono::steady_clock;

  // Says which call of NextMask() the job is. It is `urgent` if a step may wait for it.
  void Start(std::shared_ptr<TokenConstraint> constraint, std::optional<int32_t> token,
             bool urgent);

  // Makes the call, unless the job has been dropped.
  void Run();

  // Gives up a job whose mask is no longer wanted, so that no step waits for it.
  void Drop();

  // Returns the mask or the constraint's error, once the job has run. A dropped job has a null
  // mask.
  std::optional<absl::StatusOr<TokenMask>> result() const;

  // These may be read once the job has been started, and once it has a result.
  bool urgent() const { return urgent_; }
  Clock::duration run_time() const { return run_time_; }

  // Blocks until the job has been started or dropped.
  void AwaitStart() const;

  // Blocks until the job has run or `deadline` has come. Returns the mask, or null if there is
  // none.
  TokenMask AwaitMask(Clock::time_point deadline) const;

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  bool started_ = false;
  bool urgent_ = false;
  std::shared_ptr<TokenConstraint> constraint_;
  std::optional<int32_t> token_;
  Clock::duration run_time_{};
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
