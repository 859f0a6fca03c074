#include "common/worker_pool.h"

#include <sched.h>
#include <unistd.h>

#include <tuple>
#include <utility>

namespace loraplex {

// On Linux both calls affect only this thread.
void LowerThreadPriority() {
  const sched_param none = {};
  sched_setscheduler(0, SCHED_BATCH, &none);
  std::ignore = nice(10);
}

WorkerPool::WorkerPool(int threads, Priority priority) {
  threads_.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, priority] {
      if (priority == Priority::kBackground) LowerThreadPriority();
      while (Task task = Take()) task();
    });
  }
}

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Post(Task task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

WorkerPool::Task WorkerPool::Take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace loraplex
