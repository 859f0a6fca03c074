#ifndef LORAPLEX_ENGINE_FAKE_EXECUTOR_H_
#define LORAPLEX_ENGINE_FAKE_EXECUTOR_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "engine/executor.h"

namespace loraplex {

// A model whose next token is a hash of the adapter and of the KV that a row reaches through its
// block table, so that any slip in paging, stand-ins or segments changes the answer. A plan that
// breaks the contract of step.h fails its step.
//
// An adapter is its folder's name, and takes kAdapterBytes. The one named "overflow" gives logits
// that are not finite, and loads of the one named "slow" wait for AllowSlowLoads().
class FakeExecutor final : public Executor {
 public:
  static constexpr int32_t kVocabSize = 64;
  static constexpr int64_t kAdapterBytes = 100;
  static constexpr float kExpertsTouched = 2.5;

  struct Options {
    int32_t max_step_tokens = 64;
    int32_t kv_blocks = 64;
    int32_t kv_block_tokens = 4;
    // Steps wait for FinishStep() or Resume(). Otherwise they run within Submit().
    bool paused = false;
  };

  // The `count` tokens that follow `prompt`, worked out with no cache. "" is the base model.
  static std::vector<int32_t> Continuation(const std::string& adapter, std::vector<int32_t> prompt,
                                           int32_t count);
  static float Logprob(int32_t token, int32_t position) { return -(position + token / 100.0F); }

  // Makes a new folder for a test, with an adapter of each name.
  static std::filesystem::path MakeAdapterDir(const std::vector<std::string>& names);

  explicit FakeExecutor(const Options& options);

  const ModelInfo& info() const override { return info_; }
  std::future<absl::StatusOr<StepResult>> Submit(StepPlan plan) override;
  absl::Status Health() const override;
  absl::StatusOr<AdapterInfo> LoadAdapter(AdapterHandle handle,
                                          const AdapterSource& source) override;
  void UnloadAdapter(AdapterHandle handle) override;

  // Blocks until `count` steps wait to run.
  void AwaitQueuedSteps(int count);
  // Runs the oldest step, once there is one.
  void FinishStep();
  void Resume();
  // Fails Health() and every step from now on.
  void Break(absl::Status cause);

  void AllowSlowLoads();
  // Blocks until the loaded adapters are `names`, sorted.
  void AwaitLoaded(const std::vector<std::string>& names);
  int loads() const;

 private:
  void RunOldest();
  absl::StatusOr<StepResult> Run(const StepPlan& plan);
  absl::StatusOr<std::vector<std::string>> AdapterOfEachRow(const StepPlan& plan) const;

  const ModelInfo info_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool paused_;
  bool slow_loads_allowed_ = false;
  int loads_ = 0;
  absl::Status health_;
  std::deque<std::pair<StepPlan, std::promise<absl::StatusOr<StepResult>>>> queue_;
  std::map<AdapterHandle, std::string> adapters_;
  std::vector<uint64_t> kv_;
  StepResult previous_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_FAKE_EXECUTOR_H_
