#include "server/ops/token_bucket.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "server/ops/retry_time.h"

namespace loraplex {

void TokenBucket::SetRate(int64_t per_minute, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  Refill(now);
  level_ = std::min<double>(level_ + std::max<int64_t>(per_minute - per_minute_, 0), per_minute);
  per_minute_ = per_minute;
}

absl::Status TokenBucket::Admit(int64_t tokens, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  Refill(now);
  if (const double missing = std::min(tokens, per_minute_) - level_; missing > 0) {
    const absl::Duration wait =
        absl::Ceil(absl::Minutes(missing / per_minute_), absl::Milliseconds(1));
    return RetryLater(absl::StrCat("the tenant is over its tokens_per_minute of ", per_minute_,
                                   "; there is room for this call's ", tokens, " prompt tokens in ",
                                   absl::FormatDuration(wait)),
                      wait);
  }
  level_ -= tokens;
  return absl::OkStatus();
}

void TokenBucket::Spend(int64_t tokens, Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  Refill(now);
  level_ -= tokens;
}

void TokenBucket::Refill(Clock::time_point now) {
  // Threads read the clock before they have the lock.
  if (now <= filled_at_) return;
  const std::chrono::duration<double> elapsed = now - filled_at_;
  level_ = std::min<double>(level_ + elapsed.count() * per_minute_ / 60, per_minute_);
  filled_at_ = now;
}

}  // namespace loraplex
