#ifndef LORAPLEX_BACKENDS_RANK_EXECUTOR_H_
#define LORAPLEX_BACKENDS_RANK_EXECUTOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "engine/executor.h"

namespace loraplex {

class Group;

// Loads one rank's shard of the model and starts its step thread. `options.threads` and
// `options.kv_cache_bytes` are this rank's own share and are not 0. Only a GPU, and
// calibration for w8a8, use the group while loading.
//
// Every rank of `group` must be given the same plans and adapters, and each returns the same
// results. Ranks may differ in `kv_blocks`, and their byte counts are their own. A load or step
// that fails aborts the group.
absl::StatusOr<std::unique_ptr<Executor>> CreateRankExecutor(const ExecutorOptions& options,
                                                             std::shared_ptr<Group> group);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_RANK_EXECUTOR_H_
