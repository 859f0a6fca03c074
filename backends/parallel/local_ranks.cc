#include "backends/parallel/local_ranks.h"

#include <utility>

#include "absl/functional/function_ref.h"
#include "backends/collectives/c10d_group.h"
#include "backends/collectives/group.h"
#include "backends/collectives/shared_memory_group.h"
#include "backends/parallel/in_parallel.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

Fusion FusionFor(ReducePath path) {
  if (path == ReducePath::kAuto) return Fusion::kBySize;
  return path == ReducePath::kFused ? Fusion::kAlways : Fusion::kNever;
}

absl::StatusOr<LocalRanks> LoadRanks(
    const Layout& layout, const NodeEnvironment& environment,
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<Group>>(int rank)> join) {
  std::vector<std::shared_ptr<Group>> groups(layout.local_ranks());
  std::vector<Member> members(layout.local_ranks());
  const auto load = [&](int i) -> absl::Status {
    const int rank = layout.first_rank() + i;
    members[i].name = absl::StrCat("rank ", rank);
    ASSIGN_OR_RETURN(groups[i], join(rank));
    ASSIGN_OR_RETURN(members[i].executor, environment.create_rank(layout.rank_options, groups[i]));
    return absl::OkStatus();
  };
  const std::vector<absl::Status> loads = InParallel(layout.local_ranks(), load);
  for (size_t i = 0; i < loads.size(); ++i) RETURN_IF_ERROR(WithContext(loads[i], members[i].name));
  return LocalRanks{std::move(members), [groups](const absl::Status& reason) {
                      for (const std::shared_ptr<Group>& group : groups) group->Abort(reason);
                    }};
}

}  // namespace

absl::StatusOr<LocalRanks> LoadLocalRanks(const Layout& layout, const NodeEnvironment& environment,
                                          const MeetingPoint& point) {
  return LoadRanks(layout, environment, [&](int rank) -> absl::StatusOr<std::shared_ptr<Group>> {
    if (point.board) return SharedMemoryGroup(point.board, rank, FusionFor(layout.reduce));
    return JoinC10dGroup(point.store_ip, point.store_port, rank, layout.ranks);
  });
}

absl::StatusOr<std::unique_ptr<Executor>> CreateSingleNode(const Layout& layout,
                                                           const NodeEnvironment& environment) {
  if (layout.ranks == 1) return environment.create_rank(layout.rank_options, SingleRankGroup());
  ASSIGN_OR_RETURN(const std::vector<std::shared_ptr<Group>> groups,
                   layout.reduce == ReducePath::kC10d
                       ? C10dGroups(layout.ranks)
                       : SharedMemoryGroups(layout.ranks, FusionFor(layout.reduce)));
  ASSIGN_OR_RETURN(LocalRanks ranks,
                   LoadRanks(layout, environment, [&groups](int rank) { return groups[rank]; }));
  return CreateLockstep(std::move(ranks.members));
}

}  // namespace loraplex
