#include "engine/mask_chain.h"

#include <utility>

namespace loraplex {

MaskChain::MaskChain(std::shared_ptr<TokenConstraint> constraint, int32_t tokens, bool finds_forced,
                     Jobs& started)
    : queue_(std::make_shared<MaskQueue>(std::move(constraint), finds_forced)),
      tokens_left_(tokens) {
  Start(jobs_.emplace_back(std::make_shared<MaskJob>()), {}, started);
}

MaskChain::~MaskChain() { DropAllBut(0); }

void MaskChain::Start(const std::shared_ptr<MaskJob>& job, const MaskCall& call, Jobs& started) {
  job->Start(queue_, call, /*urgent=*/!lags_);
  started.push_back(job);
}

void MaskChain::DropAllBut(size_t first_jobs) {
  for (; jobs_.size() > first_jobs; jobs_.pop_back()) jobs_.back()->Drop();
  planned_ = 0;
}

std::shared_ptr<const MaskJob> MaskChain::Plan(std::optional<int32_t> drafted, Jobs& started) {
  const int32_t ahead = planned_++;
  if (ahead >= tokens_left_) return nullptr;
  if (ahead > 0) jobs_.push_back(std::make_shared<MaskJob>());
  if (drafted) Start(jobs_.back(), {taken_ + ahead, drafted, /*is_drafted=*/true}, started);
  return jobs_.back();
}

void MaskChain::Take(int32_t token, Jobs& started) {
  if (tokens_left_ == 0) return;
  --planned_;
  ++taken_;
  was_quick_ = jobs_.front()->run_time() < kQuickMask;
  if (was_quick_) lags_ = false;
  jobs_.erase(jobs_.begin());
  if (--tokens_left_ == 0) return;
  if (!jobs_.empty() && jobs_.front()->call().is_drafted) {
    if (jobs_.front()->call().token == token) return;
    DropAllBut(0);
  }
  if (jobs_.empty()) jobs_.push_back(std::make_shared<MaskJob>());
  Start(jobs_.front(), {taken_, token}, started);
}

void MaskChain::GiveBack() {
  DropAllBut(1);
  lags_ = true;
}

absl::StatusOr<bool> MaskChain::IsReady() const {
  if (!lags_ || tokens_left_ == 0) return true;
  if (planned_ > 0) return false;
  const std::optional<absl::StatusOr<TokenMask>> mask = jobs_.front()->result();
  if (mask && !mask->ok()) return mask->status();
  return mask.has_value();
}

std::vector<int32_t> MaskChain::ForcedTokens(MaskJob::Clock::time_point deadline) const {
  if (jobs_.empty() || jobs_.front()->AwaitMask(deadline) == nullptr) return {};
  return jobs_.front()->forced_tokens();
}

}  // namespace loraplex
