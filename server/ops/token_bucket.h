#ifndef LORAPLEX_SERVER_OPS_TOKEN_BUCKET_H_
#define LORAPLEX_SERVER_OPS_TOKEN_BUCKET_H_

#include <chrono>
#include <cstdint>
#include <mutex>

#include "absl/status/status.h"

namespace loraplex {

// A TokenBucket enforces one tenant's tokens_per_minute. It starts full, holds a minute's tokens at
// most, and refills steadily. It can go into debt, which the refill pays off before the next call
// is admitted. So every token counts, however large its call. Thread-safe.
class TokenBucket {
 public:
  using Clock = std::chrono::steady_clock;

  // The rate must be positive, here and in SetRate().
  explicit TokenBucket(int64_t per_minute, Clock::time_point now = Clock::now())
      : per_minute_(per_minute), level_(per_minute), filled_at_(now) {}

  // Changes the rate and the size. A bucket that grows gains only the room that is new.
  void SetRate(int64_t per_minute, Clock::time_point now = Clock::now());

  // Takes a call's prompt tokens if the bucket holds that many, or is full. Otherwise it takes
  // none, and returns RESOURCE_EXHAUSTED with the time after which it would.
  absl::Status Admit(int64_t tokens, Clock::time_point now = Clock::now());

  // Takes tokens that have been generated, whatever the bucket holds. A negative count gives some
  // back.
  void Spend(int64_t tokens, Clock::time_point now = Clock::now());

 private:
  void Refill(Clock::time_point now);

  std::mutex mutex_;
  int64_t per_minute_;
  double level_;
  Clock::time_point filled_at_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_TOKEN_BUCKET_H_
