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

// A NodeEnvironment is what a node depends on besides its flags. Tests replace parts of it.
struct NodeEnvironment {
  // This has the contract of CreateRankExecutor.
  std::function<absl::StatusOr<std::unique_ptr<Executor>>(const ExecutorOptions&,
                                                          std::shared_ptr<Group>)>
      create_rank;
  // Nodes that see the same files in this folder are on one host.
  std::filesystem::path shared_memory_folder = "/dev/shm";
  // A node waits this long at start for the others, which may have a model to download first.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(30);
  // Nodes ping each other this often.
  std::chrono::milliseconds heartbeat = std::chrono::seconds(1);
};

// A node that waits for the others logs that this often.
inline constexpr std::chrono::seconds kWaitLogPeriod(10);

// A MeetingPoint is where the ranks of a group find each other: on `board`, which is shared memory,
// if there is one, and else at c10d's store.
struct MeetingPoint {
  std::shared_ptr<SharedBoard> board;
  std::string store_ip;
  uint16_t store_port = 0;
  // Anyone can reach c10d's ports, so its ranks answer this to each other before they do any work.
  std::string challenge;
};

struct LocalRanks {
  std::vector<Member> members;
  // This aborts the members' groups. It is thread-safe, and may outlive the members.
  std::function<void(const absl::Status&)> abort;
};

// Joins this process's ranks to the group and loads their shards, all at once.
absl::StatusOr<LocalRanks> LoadLocalRanks(const Layout& layout, const NodeEnvironment& environment,
                                          const MeetingPoint& point);

// Returns the executor of a layout with one node. With one rank, that is the rank's own.
absl::StatusOr<std::unique_ptr<Executor>> CreateSingleNode(const Layout& layout,
                                                           const NodeEnvironment& environment);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_LOCAL_RANKS_H_
