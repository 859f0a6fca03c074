#ifndef LORAPLEX_ENGINE_WORKER_POOL_H_
#define LORAPLEX_ENGINE_WORKER_POOL_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace loraplex {

// Threads that start tasks in the order of their arrival. Thread-safe.
class WorkerPool {
 public:
  using Task = absl::AnyInvocable<void()>;

  explicit WorkerPool(int threads);

  // Runs the tasks that are left, and any that they post.
  ~WorkerPool();

  void Post(Task task);

 private:
  // Null once the pool is stopping and has no task left.
  Task Take();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_WORKER_POOL_H_
