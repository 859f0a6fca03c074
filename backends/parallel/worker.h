#ifndef LORAPLEX_BACKENDS_PARALLEL_WORKER_H_
#define LORAPLEX_BACKENDS_PARALLEL_WORKER_H_

#include "absl/status/status.h"
#include "backends/parallel/local_ranks.h"

namespace loraplex {

// Joins the leader and carries out its commands on this node's ranks. Returns the outcome that the
// leader ends with, or UNAVAILABLE if the leader is lost.
absl::Status FollowLeader(const Layout& layout, const NodeEnvironment& environment);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_WORKER_H_
