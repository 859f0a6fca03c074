#ifndef LORAPLEX_COMMON_WORKER_POOL_H_
#define LORAPLEX_COMMON_WORKER_POOL_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"

namespace loraplex {

// Lowers the priority of the calling thread for good. The thread then gets about a tenth of a core
// that the engine's step also wants, and does not preempt the step when it wakes. If a sandbox
// refuses the change, the thread keeps its normal priority.
void LowerThreadPriority();

// A fixed set of threads, which start tasks in the order in which they were posted. Thread-safe.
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
  // Returns the next task, or null once the pool is stopping and has no task left.
  Task Take();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_WORKER_POOL_H_
