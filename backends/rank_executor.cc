#include "backends/rank_executor.h"

#include <deque>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "backends/collectives/group.h"
#include "backends/model_shard.h"
#include "c10/core/InferenceMode.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Every call into LibTorch goes through here, so that no exception leaves the back end.
template <typename Work>
auto WithoutExceptions(const Work& work) -> decltype(work()) {
  try {
    const c10::InferenceMode no_autograd;
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const c10::Error& error) {
    return absl::InternalError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

class RankExecutor final : public Executor {
 public:
  RankExecutor(std::shared_ptr<Group> group, std::unique_ptr<ModelShard> shard)
      : group_(std::move(group)), shard_(std::move(shard)), thread_([this] { RunSteps(); }) {}

  ~RankExecutor() override {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }

  const ModelInfo& info() const override { return shard_->info(); }

  std::future<absl::StatusOr<StepResult>> Submit(StepPlan plan) override {
    const absl::MutexLock lock(mutex_);
    queue_.push_back({.plan = std::move(plan)});
    return queue_.back().result.get_future();
  }

  absl::Status Health() const override {
    const absl::MutexLock lock(mutex_);
    return health_;
  }

  absl::StatusOr<AdapterInfo> LoadAdapter(AdapterHandle handle,
                                          const AdapterSource& source) override {
    ASSIGN_OR_RETURN(auto loaded, WithoutExceptions([&] { return shard_->LoadAdapter(source); }));
    auto adapter = std::make_unique<const Adapter>(std::move(loaded.first));
    const absl::MutexLock lock(mutex_);
    adapters_.emplace(handle, std::move(adapter));
    return std::move(loaded.second);
  }

  void UnloadAdapter(AdapterHandle handle) override {
    // Outlives the lock, so that freeing holds up no step.
    decltype(adapters_)::node_type unloaded;
    const absl::MutexLock lock(mutex_);
    unloaded = adapters_.extract(handle);
  }

 private:
  struct Step {
    StepPlan plan;
    std::promise<absl::StatusOr<StepResult>> result;
  };

  void RunSteps() {
    while (std::optional<Step> step = NextStep()) {
      absl::StatusOr<StepResult> result = Run(step->plan);
      if (!result.ok()) {
        group_->Abort(result.status());
        const absl::MutexLock lock(mutex_);
        health_.Update(result.status());
      }
      step->result.set_value(std::move(result));
    }
  }

  std::optional<Step> NextStep() {
    const auto ready = [this] { return stopping_ || !queue_.empty(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&ready));
    if (queue_.empty()) return std::nullopt;
    Step step = std::move(queue_.front());
    queue_.pop_front();
    return step;
  }

  absl::StatusOr<StepResult> Run(const StepPlan& plan) {
    std::vector<const Adapter*> adapters;
    {
      const absl::MutexLock lock(mutex_);
      RETURN_IF_ERROR(health_);
      for (const AdapterSegment& segment : plan.segments) {
        const auto found = adapters_.find(segment.adapter);
        if (found == adapters_.end()) return absl::InternalError("a step names no loaded adapter");
        adapters.push_back(found->second.get());
      }
    }
    return WithoutExceptions([&] { return shard_->Run(plan, adapters); });
  }

  const std::shared_ptr<Group> group_;
  const std::unique_ptr<ModelShard> shard_;
  mutable absl::Mutex mutex_;
  std::deque<Step> queue_;
  absl::flat_hash_map<AdapterHandle, std::unique_ptr<const Adapter>> adapters_;
  absl::Status health_;
  bool stopping_ = false;
  // Last, so that it starts after the rest and is joined before it.
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> CreateRankExecutor(const ExecutorOptions& options,
                                                             std::shared_ptr<Group> group) {
  auto shard = WithoutExceptions([&] { return ModelShard::Load(options, *group); });
  if (shard.ok()) return std::make_unique<RankExecutor>(std::move(group), *std::move(shard));
  // The others may be waiting for this rank in their calibration.
  group->Abort(shard.status());
  return shard.status();
}

}  // namespace loraplex
