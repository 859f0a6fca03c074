#include "engine/mask_job.h"

#include <ranges>
#include <utility>

#include "common/thread_time.h"

namespace loraplex {

void MaskJob::Start(std::shared_ptr<TokenConstraint> constraint, std::optional<int32_t> token,
                    bool urgent) {
  const std::lock_guard lock(mutex_);
  constraint_ = std::move(constraint);
  token_ = token;
  urgent_ = urgent;
  started_ = true;
  changed_.notify_all();
}

void MaskJob::Run() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<TokenConstraint> constraint = std::move(constraint_);
  if (result_) return;
  lock.unlock();
  const absl::Duration start = ThreadTime();
  absl::StatusOr<TokenMask> mask = constraint->NextMask(token_);
  const std::chrono::nanoseconds run_time = absl::ToChronoNanoseconds(ThreadTime() - start);
  lock.lock();
  if (result_) return;
  run_time_ = run_time;
  result_ = std::move(mask);
  changed_.notify_all();
}

void MaskJob::Drop() {
  const std::lock_guard lock(mutex_);
  started_ = true;
  if (!result_) result_ = TokenMask();
  changed_.notify_all();
}

std::optional<absl::StatusOr<TokenMask>> MaskJob::result() const {
  const std::lock_guard lock(mutex_);
  return result_;
}

void MaskJob::AwaitStart() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return started_; });
}

TokenMask MaskJob::AwaitMask(Clock::time_point deadline) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [this] { return result_.has_value(); });
  return result_ ? result_->value_or(nullptr) : nullptr;
}

int32_t JobMasks::Add(std::shared_ptr<const MaskJob> job) {
  jobs_.push_back(std::move(job));
  return static_cast<int32_t>(jobs_.size()) - 1;
}

// Jobs start and run about in order. So waiting for the last one first wakes this thread least.
const std::vector<TokenMask>& JobMasks::Wait() {
  std::call_once(collected_, [this] {
    for (const auto& job : jobs_ | std::views::reverse) job->AwaitStart();
    const MaskJob::Clock::time_point deadline = MaskJob::Clock::now() + patience_;
    masks_.resize(jobs_.size());
    for (size_t i = jobs_.size(); i-- > 0;) masks_[i] = jobs_[i]->AwaitMask(deadline);
  });
  return masks_;
}

}  // namespace loraplex
