#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_STRAND_H_

#include <deque>
#include <memory>
#include <mutex>

#include "common/worker_pool.h"

namespace loraplex {

// Runs one object's tasks on a pool, in order and one at a time. Thread-safe.
class Strand {
 public:
  explicit Strand(WorkerPool& pool) : pool_(pool) {}

  // `owner` holds the strand, and is kept while tasks run. A task that is not `urgent` may wait for
  // a later one, which saves waking a thread.
  void Post(std::shared_ptr<void> owner, WorkerPool::Task task, bool urgent = true);

  // Drops the tasks that wait, and all later ones. The pool is not touched again.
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
