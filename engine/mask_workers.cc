#include "engine/mask_workers.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

namespace loraplex {
namespace {

// Waking a thread costs about as much as a few masks do.
constexpr int kJobsPerWakeUp = 8;

// Several threads take jobs from one batch.
struct Batch {
  std::vector<std::shared_ptr<MaskJob>> jobs;
  std::atomic<size_t> taken = 0;
};

}  // namespace

MaskWorkers::MaskWorkers(std::function<void()> on_done)
    : on_done_(std::move(on_done)),
      threads_(std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 3, 8)),
      urgent_workers_(threads_) {}

void MaskWorkers::Run(std::vector<std::shared_ptr<MaskJob>> jobs) {
  if (jobs.empty()) return;
  const auto batch = std::make_shared<Batch>();
  for (std::shared_ptr<MaskJob>& job : jobs) {
    if (job->urgent()) {
      batch->jobs.push_back(std::move(job));
      continue;
    }
    slow_worker_.Post([this, job = std::move(job)] {
      job->Run();
      on_done_();
    });
  }
  // With two threads, a job that turns out to be slow does not make those behind it late.
  const int count = static_cast<int>(batch->jobs.size());
  const int threads = std::min(count, std::clamp(count / kJobsPerWakeUp, 2, threads_));
  for (int thread = 0; thread < threads; ++thread) {
    urgent_workers_.Post([this, batch] {
      for (size_t i = batch->taken++; i < batch->jobs.size(); i = batch->taken++) {
        batch->jobs[i]->Run();
      }
      on_done_();
    });
  }
}

}  // namespace loraplex
