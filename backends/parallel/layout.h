#ifndef LORAPLEX_BACKENDS_PARALLEL_LAYOUT_H_
#define LORAPLEX_BACKENDS_PARALLEL_LAYOUT_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "backends/executor_options.h"

namespace loraplex {

inline constexpr uint16_t kDefaultLeaderPort = 29600;

// A LeaderAddress is where the other nodes reach node 0. An IPv6 host has no brackets.
struct LeaderAddress {
  std::string host;
  uint16_t port = kDefaultLeaderPort;
};

// Reads HOST or HOST:PORT, or returns INVALID_ARGUMENT.
absl::StatusOr<LeaderAddress> ParseLeaderAddress(std::string_view address);

// Returns the number of ranks on all nodes together. By default each node has one.
int CountRanks(const ExecutorOptions& options);

// A Layout says how the ranks are spread over nodes. A rank holds one shard of the model, and a
// node is a process with an equal share of the ranks. Node 0 is the leader, and the rest are
// workers.
struct Layout {
  int ranks = 1;
  int nodes = 1;
  int node_rank = 0;
  // This is set only with more than one node.
  LeaderAddress leader;
  // Each of this process's ranks gets these, which have its share of the threads and the memory.
  ExecutorOptions rank_options;

  int local_ranks() const { return ranks / nodes; }
  int first_rank() const { return node_rank * local_ranks(); }
};

// Works out the layout of options that the command line has checked, and fills in their defaults
// from what this process may use. Its only error is that of ParseLeaderAddress().
absl::StatusOr<Layout> PlanLayout(const ExecutorOptions& options, int usable_cpus,
                                  int64_t available_memory);

// Returns HOST:PORT, with brackets around an IPv6 host.
std::string JoinHostPort(const std::string& host, uint16_t port);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_LAYOUT_H_
