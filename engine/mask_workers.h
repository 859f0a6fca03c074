#ifndef LORAPLEX_ENGINE_MASK_WORKERS_H_
#define LORAPLEX_ENGINE_MASK_WORKERS_H_

#include <functional>
#include <memory>
#include <vector>

#include "common/worker_pool.h"
#include "engine/mask_job.h"

namespace loraplex {

// MaskWorkers are the threads that run mask jobs. The jobs that no step waits for have a thread of
// their own, with a low priority, so that slow constraints delay only each other. Thread-safe.
class MaskWorkers {
 public:
  // `on_done` is called on a worker some time after each job has run.
  explicit MaskWorkers(std::function<void()> on_done);

  // Returns at once.
  void Run(std::vector<std::shared_ptr<MaskJob>> jobs);

 private:
  const std::function<void()> on_done_;
  const int threads_;
  WorkerPool urgent_workers_;
  WorkerPool slow_worker_{1, WorkerPool::Priority::kBackground};
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_MASK_WORKERS_H_
