#include "backends/parallel/local_ranks.h"

#include <utility>

#include "backends/collectives/c10d_group.h"
#include "backends/collectives/group.h"
#include "backends/collectives/ip_address.h"
#include "backends/collectives/shared_memory_group.h"
#include "backends/parallel/in_parallel.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

absl::StatusOr<std::shared_ptr<Group>> JoinGroup(const Layout& layout, const MeetingPoint& point,
                                                 int rank) {
  if (!point.board) return JoinC10dGroup(point.store_ip, point.store_port, rank, layout.ranks);
  Fusion fusion = Fusion::kBySize;
  if (layout.reduce == ReducePath::kFused) fusion = Fusion::kAlways;
  if (layout.reduce == ReducePath::kSharedMemory) fusion = Fusion::kNever;
  return SharedMemoryGroup(point.board, rank, fusion);
}

}  // namespace

absl::StatusOr<LocalRanks> LoadLocalRanks(const Layout& layout, const NodeEnvironment& environment,
                                          const MeetingPoint& meeting_point) {
  std::vector<std::shared_ptr<Group>> groups(layout.local_ranks());
  std::vector<Member> members(layout.local_ranks());
  const auto load = [&](int i) -> absl::Status {
    const int rank = layout.first_rank() + i;
    members[i].name = absl::StrCat("rank ", rank);
    ASSIGN_OR_RETURN(groups[i], JoinGroup(layout, meeting_point, rank));
    ASSIGN_OR_RETURN(members[i].executor, environment.create_rank(layout.rank_options, groups[i]));
    return absl::OkStatus();
  };
  const std::vector<absl::Status> loads = InParallel(layout.local_ranks(), load);
  for (size_t i = 0; i < loads.size(); ++i) RETURN_IF_ERROR(WithContext(loads[i], members[i].name));
  return LocalRanks{std::move(members), [groups](const absl::Status& reason) {
                      for (const std::shared_ptr<Group>& group : groups) group->Abort(reason);
                    }};
}

absl::StatusOr<std::unique_ptr<Executor>> CreateSingleNode(const Layout& layout,
                                                           const NodeEnvironment& environment) {
  if (layout.ranks == 1) return environment.create_rank(layout.rank_options, SingleRankGroup());
  MeetingPoint point;
  C10dStore store;
  if (layout.reduce == ReducePath::kC10d) {
    ASSIGN_OR_RETURN(store, StartC10dStore(kLoopbackIp));
    point = {.store_ip = kLoopbackIp, .store_port = store.port};
  } else {
    ASSIGN_OR_RETURN(point.board, SharedBoard::Create(layout.ranks));
  }
  ASSIGN_OR_RETURN(LocalRanks ranks, LoadLocalRanks(layout, environment, point));
  return CreateLockstep(std::move(ranks.members));
}

}  // namespace loraplex
