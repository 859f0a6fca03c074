#ifndef LORAPLEX_BACKENDS_PARALLEL_LEADER_H_
#define LORAPLEX_BACKENDS_PARALLEL_LEADER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backends/parallel/local_ranks.h"

namespace loraplex {

// Returns the executor of node 0 of several. Waits for the workers, picks the transport, and loads
// the model on every rank. The workers are told if this fails, and when the executor is destroyed.
absl::StatusOr<std::unique_ptr<Executor>> CreateLeader(const Layout& layout,
                                                       const NodeEnvironment& environment);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_LEADER_H_
