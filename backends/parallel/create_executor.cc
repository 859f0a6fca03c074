#include "backends/parallel/create_executor.h"

#include "backends/collectives/group.h"
#include "backends/parallel/layout.h"
#include "backends/parallel/resources.h"
#include "backends/rank_executor.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<std::unique_ptr<Executor>> CreateExecutor(const ExecutorOptions& options) {
  ASSIGN_OR_RETURN(const Layout layout, PlanLayout(options, UsableCpus(), AvailableMemory()));
  if (layout.ranks > 1) return absl::UnimplementedError("more than one rank");
  return CreateRankExecutor(layout.rank_options, SingleRankGroup());
}

absl::Status RunWorker(const ExecutorOptions& options) {
  return absl::UnimplementedError("more than one node");
}

}  // namespace loraplex
