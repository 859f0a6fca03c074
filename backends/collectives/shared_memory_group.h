#ifndef LORAPLEX_BACKENDS_COLLECTIVES_SHARED_MEMORY_GROUP_H_
#define LORAPLEX_BACKENDS_COLLECTIVES_SHARED_MEMORY_GROUP_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/collectives/shared_board.h"

namespace loraplex {

class Group;

// A Fusion says when ProduceAndAllReduce reduces tiles while later ones are computed.
enum class Fusion {
  kBySize,
  kAlways,  // For any matrix that fits in a slot of the board.
  kNever,
};

// Returns one rank's end of a group on one host, for CPU tensors. All ranks must use the same
// `fusion`.
std::shared_ptr<Group> SharedMemoryGroup(std::shared_ptr<SharedBoard> board, int rank,
                                         Fusion fusion);

// Returns all the ends of a new group, in rank order, for threads of this process.
absl::StatusOr<std::vector<std::shared_ptr<Group>>> SharedMemoryGroups(
    int size, Fusion fusion = Fusion::kBySize);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_COLLECTIVES_SHARED_MEMORY_GROUP_H_
