#include "server/requests/support/strand.h"

#include <utility>

namespace loraplex {
namespace {

// Keeps short the run of tasks that a late wake-up brings.
constexpr size_t kMaxDeferredTasks = 32;

}  // namespace

void Strand::Post(std::shared_ptr<void> owner, WorkerPool::Task task, bool urgent) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  tasks_.push_back(std::move(task));
  if (running_ || (!urgent && tasks_.size() < kMaxDeferredTasks)) return;
  running_ = true;
  pool_.Post([this, owner = std::move(owner)] {
    while (WorkerPool::Task next = Next()) next();
  });
}

void Strand::Close() {
  // Outlives the lock, because what a task holds may post another as it ends.
  std::deque<WorkerPool::Task> dropped;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  dropped.swap(tasks_);
}

WorkerPool::Task Strand::Next() {
  const std::lock_guard lock(mutex_);
  running_ = !tasks_.empty();
  if (!running_) return nullptr;
  WorkerPool::Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace loraplex
