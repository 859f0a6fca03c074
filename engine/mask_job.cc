#include "engine/mask_job.h"

#include <ranges>
#include <utility>

#include "common/thread_time.h"

namespace loraplex {

void MaskQueue::Add(std::weak_ptr<MaskJob> job) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(job));
}

void MaskQueue::Drain() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_draining_, true)) return;
  while (!waiting_.empty()) {
    const std::shared_ptr<MaskJob> job = waiting_.front().lock();
    waiting_.erase(waiting_.begin());
    lock.unlock();
    if (job && !job->result()) Run(*job);
    lock.lock();
  }
  is_draining_ = false;
}

void MaskQueue::Run(MaskJob& job) {
  const auto& [tokens, token, is_drafted] = job.call();
  const TokenMask allowed = std::exchange(allowed_, nullptr);
  if (is_drafted && !(allowed && allowed->Has(*token))) return job.Drop();

  const absl::Duration start = ThreadTime();
  if (token && given_ >= tokens) constraint_->Rewind(tokens - 1);
  given_ = tokens;
  absl::StatusOr<TokenMask> mask = constraint_->NextMask(token);
  allowed_ = mask.value_or(nullptr);
  std::vector<int32_t> forced;
  if (finds_forced_ && mask.ok()) forced = constraint_->ForcedTokens();
  job.Finish(std::move(mask), std::move(forced), absl::ToChronoNanoseconds(ThreadTime() - start));
}

void MaskJob::Start(const std::shared_ptr<MaskQueue>& queue, const MaskCall& call, bool urgent) {
  {
    const std::lock_guard lock(mutex_);
    queue_ = queue;
    call_ = call;
    urgent_ = urgent;
    started_ = true;
    changed_.notify_all();
  }
  queue->Add(weak_from_this());
}

// A plan may keep the job for a while, which must not keep the constraint.
void MaskJob::Run() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<MaskQueue> queue = std::exchange(queue_, nullptr);
  lock.unlock();
  if (queue) queue->Drain();
}

void MaskJob::Finish(absl::StatusOr<TokenMask> mask, std::vector<int32_t> forced_tokens,
                     Clock::duration run_time) {
  const std::lock_guard lock(mutex_);
  if (result_) return;
  run_time_ = run_time;
  forced_tokens_ = std::move(forced_tokens);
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
