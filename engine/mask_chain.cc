#include "engine/mask_chain.h"

#include <utility>

namespace loraplex {

MaskChain::MaskChain(std::shared_ptr<TokenConstraint> constraint, int32_t tokens, Jobs& started)
    : constraint_(std::move(constraint)), tokens_left_(tokens) {
  StartJob(std::nullopt, started);
}

MaskChain::~MaskChain() {
  if (current_) current_->Drop();
  if (next_) next_->Drop();
}

void MaskChain::StartJob(std::optional<int32_t> token, Jobs& started) {
  current_ = next_ ? std::move(next_) : std::make_shared<MaskJob>();
  current_->Start(constraint_, token, /*urgent=*/!lags_);
  started.push_back(current_);
}

std::shared_ptr<const MaskJob> MaskChain::Plan() {
  const int32_t ahead = planned_++;
  if (ahead >= tokens_left_) return nullptr;
  if (ahead == 0) return current_;
  return next_ = std::make_shared<MaskJob>();
}

void MaskChain::Take(int32_t token, Jobs& started) {
  --planned_;
  if (tokens_left_ == 0) return;
  if (lags_ && current_->run_time() < kQuickMask) lags_ = false;
  current_ = nullptr;
  if (--tokens_left_ > 0) StartJob(token, started);
}

void MaskChain::GiveBack() {
  if (next_) std::exchange(next_, nullptr)->Drop();
  planned_ = 0;
  lags_ = true;
}

absl::StatusOr<bool> MaskChain::IsReady() const {
  if (!lags_ || tokens_left_ == 0) return true;
  if (planned_ > 0) return false;
  const std::optional<absl::StatusOr<TokenMask>> mask = current_->result();
  if (mask && !mask->ok()) return mask->status();
  return mask.has_value();
}

}  // namespace loraplex
