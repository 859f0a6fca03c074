#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_

#include <deque>
#include <memory>
#include <mutex>

#include "common/worker_pool.h"

namespace loraplex {

// A strand runs one object's tasks on a shared pool of threads, in order and one at a time, so that
// the tasks need no lock among themselves. Thread-safe.
class Strand {
 public:
  explicit Strand(WorkerPool& pool) : pool_(pool) {}

  // Queues `task`. `owner` is the object that contains the strand, and is kept alive while tasks
  // run. A task that is not `urgent` may wait until a later one is posted, which saves waking a
  // thread.
  void Post(std::shared_ptr<void> owner, WorkerPool::Task task, bool urgent = true);

  // Drops the tasks that are waiting, and any that are posted later. The strand never uses the pool
  // again.
  void Close();

 private:
  WorkerPool::Task Next();

  WorkerPool& pool_;
  std::mutex mutex_;
  std::deque<WorkerPool::Task> tasks_;
  bool running_ = false;
  bool closed_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_
