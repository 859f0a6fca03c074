#include "backends/kernels/cpu/step_threads.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "backends/kernels/cpu/thread_pool.h"

namespace loraplex::cpu {
namespace {

thread_local const StepThreads* current = nullptr;

// Returns the other pools that have run a step in this process, and notes that `pool` has.
std::vector<std::shared_ptr<ThreadPool>> OtherPools(const std::shared_ptr<ThreadPool>& pool) {
  struct Known {
    std::mutex mutex;
    std::vector<std::weak_ptr<ThreadPool>> pools;
  };
  // A step may still run while the process exits.
  static Known& known = *new Known;

  std::vector<std::shared_ptr<ThreadPool>> others;
  const std::lock_guard lock(known.mutex);
  for (const std::weak_ptr<ThreadPool>& entry : known.pools) {
    if (auto other = entry.lock(); other && other != pool) others.push_back(std::move(other));
  }
  known.pools.assign(others.begin(), others.end());
  known.pools.emplace_back(pool);
  return others;
}

}  // namespace

StepThreads::StepThreads(std::shared_ptr<ThreadPool> pool) : pool_(std::move(pool)) {
  if (pool_ == nullptr) return;
  if (!pool_->placement().empty()) KeepThreadTo(pool_->placement().front().cpus);
  others_ = OtherPools(pool_);
  current = this;
}

StepThreads::~StepThreads() { current = nullptr; }

void StepThreads::ForPieces(int64_t count, int64_t least,
                            absl::FunctionRef<void(int64_t, int64_t)> task) {
  current == nullptr ? task(0, count) : current->pool_->ForPieces(count, least, task);
}

bool StepThreads::HelpOtherRanks() {
  return current != nullptr && std::ranges::any_of(current->others_, &ThreadPool::Help);
}

}  // namespace loraplex::cpu
