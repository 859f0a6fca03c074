#ifndef LORAPLEX_COMMON_WORKER_POOL_H_
#define LORAPLEX_COMMON_WORKER_POOL_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace loraplex {

// From now on the calling thread gets about a tenth of a core that a step also wants, and does not
// preempt the step on waking. Where a sandbox refuses this, the thread runs as others do.
void LowerThreadPriority();

// Threads that start tasks in the order of their arrival. Thread-safe.
class WorkerPool {
 public:
  using Task = absl::AnyInvocable<void()>;

  // kBackground threads call LowerThreadPriority().
  enum class Priority { kNormal, kBackground };

  explicit WorkerPool(int threads, Priority priority = Priority::kNormal);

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

#endif  // LORAPLEX_COMMON_WORKER_POOL_H_
