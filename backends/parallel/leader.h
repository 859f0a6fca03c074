#ifndef LORAPLEX_BACKENDS_PARALLEL_LEADER_H_
#define LORAPLEX_BACKENDS_PARALLEL_LEADER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backends/parallel/local_ranks.h"

namespace loraplex {

// The executor of node 0 of several. Waits for the workers, picks the transport, and loads the
// model on every rank. The workers are told of a failure here, and of its destruction.
absl::StatusOr<std::unique_ptr<Executor>> CreateLeader(const Layout& layout,
                                                       const NodeEnvironment& environment);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_LEADER_H_
