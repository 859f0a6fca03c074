#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_

#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "common/fair_pool.h"
#include "common/worker_pool.h"
#include "server/ops/tenants.h"

namespace loraplex {

// A strand runs one object's tasks on a shared pool of threads, in order and one at a time, so that
// the tasks need no lock among themselves. Thread-safe.
class Strand {
 public:
  // A strand starts no further task once it has had a thread for one Turn, but queues for the pool
  // again. A long task should therefore stop when a Turn is over, and post the rest of its work.
  class Turn {
   public:
    bool IsOver() const { return std::chrono::steady_clock::now() >= end_; }

   private:
    const std::chrono::steady_clock::time_point end_ =
        std::chrono::steady_clock::now() + std::chrono::milliseconds(5);
  };

  explicit Strand(WorkerPool& pool);
  // The strand's turns count as those of that lane of `tenant`, which must outlive it.
  Strand(FairPool& pool, const Tenant& tenant, size_t lane);

  // Queues `task`. `owner` is the object that contains the strand, and is kept alive while tasks
  // run. A task that is not `urgent` may wait until a later one is posted, which saves waking a
  // thread.
  void Post(std::shared_ptr<void> owner, WorkerPool::Task task, bool urgent = true);

  // Drops the tasks that are waiting, and any that are posted later. The strand never uses the pool
  // again.
  void Close();

 private:
  // This requires `mutex_`.
  void QueueForTurn(std::shared_ptr<void> owner);
  // Returns null if no task is left or the turn is over.
  WorkerPool::Task Next(const Turn& turn, const std::shared_ptr<void>& owner);

  const std::function<void(WorkerPool::Task)> post_to_pool_;
  std::mutex mutex_;
  std::deque<WorkerPool::Task> tasks_;
  bool running_ = false;
  bool closed_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_
