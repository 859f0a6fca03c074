#include "server/requests/support/strand.h"

#include <utility>

namespace loraplex {
namespace {

// Keeps short the run of tasks that a late wake-up brings.
constexpr size_t kMaxDeferredTasks = 32;

}  // namespace

Strand::Strand(WorkerPool& pool)
    : post_to_pool_([&pool](WorkerPool::Task task) { pool.Post(std::move(task)); }) {}

Strand::Strand(FairPool& pool, const Tenant& tenant, size_t lane)
    : post_to_pool_([&pool, &tenant, lane](WorkerPool::Task task) {
        pool.Post(tenant.name, tenant.weight, std::move(task), lane);
      }) {}

void Strand::Post(std::shared_ptr<void> owner, WorkerPool::Task task, bool urgent) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  tasks_.push_back(std::move(task));
  if (running_ || (!urgent && tasks_.size() < kMaxDeferredTasks)) return;
  running_ = true;
  QueueForTurn(std::move(owner));
}

void Strand::QueueForTurn(std::shared_ptr<void> owner) {
  post_to_pool_([this, owner = std::move(owner)] {
    const Turn turn;
    while (WorkerPool::Task next = Next(turn, owner)) next();
  });
}

void Strand::Close() {
  // Outlives the lock, because what a task holds may post another as it ends.
  std::deque<WorkerPool::Task> dropped;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  dropped.swap(tasks_);
}

WorkerPool::Task Strand::Next(const Turn& turn, const std::shared_ptr<void>& owner) {
  const std::lock_guard lock(mutex_);
  running_ = !tasks_.empty();
  if (!running_) return nullptr;
  if (turn.IsOver()) {
    QueueForTurn(owner);
    return nullptr;
  }
  WorkerPool::Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace loraplex
