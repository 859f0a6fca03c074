#ifndef LORAPLEX_BACKENDS_PARALLEL_LAYOUT_H_
#define LORAPLEX_BACKENDS_PARALLEL_LAYOUT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "backends/executor_options.h"

namespace loraplex {

inline constexpr uint16_t kDefaultLeaderPort = 29600;
inline constexpr int kMaxRanks = 256;

enum class ReducePath { kAuto, kFused, kSharedMemory, kC10d };

// Where the ranks are, and what each of this process's gets.
struct Layout {
  int ranks = 1;
  int nodes = 1;
  int node_rank = 0;
  ReducePath reduce = ReducePath::kAuto;
  // With more than one node. An IPv6 host has no brackets.
  std::string leader_host;
  uint16_t leader_port = kDefaultLeaderPort;
  // With one rank's share of the threads and the memory.
  ExecutorOptions rank_options;

  int local_ranks() const { return ranks / nodes; }
  int first_rank() const { return node_rank * local_ranks(); }
};

// Checks the options that concern more than one rank, and fills in the defaults from what this
// process may use. INVALID_ARGUMENT names the flag.
absl::StatusOr<Layout> PlanLayout(const ExecutorOptions& options, int usable_cpus,
                                  int64_t available_memory);

// HOST:PORT, with brackets around an IPv6 host.
std::string JoinHostPort(const std::string& host, uint16_t port);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_LAYOUT_H_
