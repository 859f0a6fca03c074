#ifndef LORAPLEX_COMMON_FAIR_POOL_H_
#define LORAPLEX_COMMON_FAIR_POOL_H_

#include <cstddef>
#include <mutex>
#include <string_view>
#include <utility>

#include "common/fair_queue.h"
#include "common/worker_pool.h"

namespace loraplex {

// A FairPool is a WorkerPool that starts its tasks in the order of a FairQueue. It counts tasks and
// not their time, so long work should come in pieces. Its destructor runs the tasks that are left.
// Thread-safe.
class FairPool {
 public:
  explicit FairPool(int threads, WorkerPool::Priority priority = WorkerPool::Priority::kNormal)
      : workers_(threads, priority) {}

  void Post(std::string_view tenant, double weight, WorkerPool::Task task, size_t lane = 0) {
    const std::lock_guard lock(mutex_);
    tasks_.Push(tenant, weight, std::move(task), lane);
    workers_.Post([this] { Next()(); });
  }

 private:
  WorkerPool::Task Next() {
    const std::lock_guard lock(mutex_);
    return tasks_.Pop();
  }

  std::mutex mutex_;
  FairQueue<WorkerPool::Task> tasks_;
  // The workers come last, because their tasks use the other members.
  WorkerPool workers_;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_FAIR_POOL_H_
