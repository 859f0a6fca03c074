#include "backends/parallel/local_ranks.h"

#include <utility>

#include "ATen/ops/from_blob.h"
#include "absl/functional/function_ref.h"
#include "backends/collectives/c10d_group.h"
#include "backends/collectives/group.h"
#include "backends/collectives/shared_memory_group.h"
#include "backends/parallel/in_parallel.h"
#include "backends/parallel/rank_secret.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

Fusion FusionFor(ReducePath path) {
  if (path == ReducePath::kAuto) return Fusion::kBySize;
  return path == ReducePath::kFused ? Fusion::kAlways : Fusion::kNever;
}

// Each pair of ranks has a connection of its own, so each pair exchanges proofs.
absl::Status ProveToPeers(Group& group, const std::string& secret, const std::string& challenge) {
  const auto speaker = [](int from, int to) { return absl::StrCat("rank ", from, " to ", to); };
  std::string sent;
  for (int peer = 0; peer < group.size(); ++peer) {
    sent += Prove(secret, speaker(group.rank(), peer), challenge);
  }
  std::string received(sent.size(), '\0');
  const int64_t bytes = std::ssize(sent) / group.size();
  const auto as_rows = [&](std::string& proofs) {
    return at::from_blob(proofs.data(), {group.size(), bytes}, at::kByte);
  };
  const std::vector<int64_t> one_each(group.size(), 1);
  RETURN_IF_ERROR(group.AllToAll(as_rows(sent), one_each, as_rows(received), one_each));
  for (int peer = 0; peer < group.size(); ++peer) {
    const std::string_view proof = std::string_view(received).substr(peer * bytes, bytes);
    if (IsProof(proof, secret, speaker(peer, group.rank()), challenge)) continue;
    return absl::UnauthenticatedError(
        absl::StrCat("a process without the group's secret has joined c10d as rank ", peer));
  }
  return absl::OkStatus();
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
  const Fusion fusion = FusionFor(layout.rank_options.reduce);
  return LoadRanks(layout, environment, [&](int rank) -> absl::StatusOr<std::shared_ptr<Group>> {
    if (point.board) return SharedMemoryGroup(point.board, rank, fusion);
    ASSIGN_OR_RETURN(std::shared_ptr<Group> group,
                     JoinC10dGroup(point.store_ip, point.store_port, rank, layout.ranks));
    RETURN_IF_ERROR(ProveToPeers(*group, layout.rank_options.rank_secret, point.challenge));
    return group;
  });
}

absl::StatusOr<std::unique_ptr<Executor>> CreateSingleNode(const Layout& layout,
                                                           const NodeEnvironment& environment) {
  if (layout.ranks == 1) return environment.create_rank(layout.rank_options, SingleRankGroup());
  const ReducePath reduce = layout.rank_options.reduce;
  ASSIGN_OR_RETURN(const std::vector<std::shared_ptr<Group>> groups,
                   reduce == ReducePath::kC10d
                       ? C10dGroups(layout.ranks)
                       : SharedMemoryGroups(layout.ranks, FusionFor(reduce)));
  ASSIGN_OR_RETURN(LocalRanks ranks,
                   LoadRanks(layout, environment, [&groups](int rank) { return groups[rank]; }));
  return CreateLockstep(std::move(ranks.members));
}

}  // namespace loraplex
