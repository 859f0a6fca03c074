#ifndef LORAPLEX_COMMON_PERIODIC_H_
#define LORAPLEX_COMMON_PERIODIC_H_

#include <functional>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "common/worker_pool.h"

namespace loraplex {

// Runs a task again and again on a thread of low priority, with a pause before each run. The
// destructor waits for a run that has begun, so a long one should heed its stop token.
class Periodic {
 public:
  Periodic(absl::Duration pause, std::function<void(const std::stop_token&)> task)
      : thread_([this, pause, task = std::move(task)](const std::stop_token& stop) {
          LowerThreadPriority();
          while (!ending_.WaitForNotificationWithTimeout(pause)) task(stop);
        }) {}
  ~Periodic() { ending_.Notify(); }

 private:
  absl::Notification ending_;
  std::jthread thread_;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_PERIODIC_H_
