#ifndef LORAPLEX_BACKENDS_PARALLEL_LOCAL_RANKS_H_
#define LORAPLEX_BACKENDS_PARALLEL_LOCAL_RANKS_H_

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/collectives/shared_board.h"
#include "backends/parallel/layout.h"
#include "backends/parallel/lockstep.h"

namespace loraplex {

class Group;

// What a node depends on besides its flags.
struct NodeEnvironment {
  // Has CreateRankExecutor's contract.
  std::function<absl::StatusOr<std::unique_ptr<Executor>>(const ExecutorOptions&,
                                                          std::shared_ptr<Group>)>
      create_rank;
  // Nodes that see the same one are on one host.
  std::filesystem::path shared_memory_folder = "/dev/shm";
  // How long a node waits at start for the others, which may have a model to download first.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(30);
  // How often nodes ping each other.
  std::chrono::milliseconds heartbeat = std::chrono::seconds(1);
};

// How often a node that waits for the others says so.
inline constexpr std::chrono::seconds kWaitLogPeriod(10);

// Where the ranks of a group find each other: on `board` if there is one, else at c10d's store.
struct MeetingPoint {
  std::shared_ptr<SharedBoard> board;
  std::string store_ip;
  uint16_t store_port = 0;
  // Anyone can reach c10d's ports, so its ranks answer this to each other before they do any work.
  std::string challenge;
};

struct LocalRanks {
  std::vector<Member> members;
  // Aborts their groups. Thread-safe, and may outlive the members.
  std::function<void(const absl::Status&)> abort;
};

// Joins this process's ranks to the group and loads their shards, all at once.
absl::StatusOr<LocalRanks> LoadLocalRanks(const Layout& layout, const NodeEnvironment& environment,
                                          const MeetingPoint& point);

// The executor of a layout with one node. With one rank, it is that rank's own.
absl::StatusOr<std::unique_ptr<Executor>> CreateSingleNode(const Layout& layout,
                                                           const NodeEnvironment& environment);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_LOCAL_RANKS_H_
