#ifndef LORAPLEX_BACKENDS_MODEL_SHARD_H_
#define LORAPLEX_BACKENDS_MODEL_SHARD_H_

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/checkpoint/original_model.h"
#include "backends/executor_options.h"
#include "backends/models/decoder.h"
#include "engine/executor.h"

namespace loraplex {

// One rank's kernels, weights and KV cache. Synchronous, and may throw LibTorch's exceptions.
class ModelShard {
 public:
  // `group` must outlive the shard.
  static absl::StatusOr<std::unique_ptr<ModelShard>> Load(const ExecutorOptions& options,
                                                          Group& group);

  const ModelInfo& info() const { return info_; }

  // Thread-safe, beside Run too.
  absl::StatusOr<std::pair<Adapter, AdapterInfo>> LoadAdapter(const AdapterSource& source) const;

  // `adapters` has one for each of the plan's segments.
  absl::StatusOr<StepResult> Run(const StepPlan& plan, std::span<const Adapter* const> adapters);

 private:
  ModelShard(std::unique_ptr<Kernels> kernels, std::unique_ptr<Checkpoint> checkpoint);
  absl::Status AllocateKv(int64_t budget);

  std::unique_ptr<Kernels> kernels_;
  // Stays open for adapters that need more of a weight than this rank holds.
  std::unique_ptr<Checkpoint> checkpoint_;
  OriginalModel original_;
  Scratch scratch_;
  AdapterSites sites_;
  Decoder decoder_;
  std::vector<KvCache> caches_;
  ModelInfo info_;
  // By the last step, for the next one's stand-ins.
  std::vector<int32_t> sampled_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODEL_SHARD_H_
