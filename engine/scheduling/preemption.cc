#include "engine/scheduling/preemption.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"

namespace loraplex {
namespace {

ScheduledSequence* Choose(const Shortage& shortage,
                          absl::FunctionRef<bool(const ScheduledSequence&)> may_go) {
  const auto is_above = [&](const auto& party) {
    return !shortage.lanes.IsWithinShare(party, shortage.resource);
  };
  // The tenant comes first and alone, because its priorities mean nothing to another.
  ScheduledSequence* victim = nullptr;
  for (ScheduledSequence* sequence : shortage.running | std::views::reverse) {
    if (sequence == shortage.spared || !may_go(*sequence)) continue;
    const bool is_too_large = is_above(*sequence->lane->tenant);
    if (victim == nullptr || is_too_large) victim = sequence;
    if (is_too_large) break;
  }
  if (victim == nullptr) return nullptr;

  const auto rank = [&](const ScheduledSequence& sequence) {
    const Lane& lane = *sequence.lane;
    // An adapter's memory comes free only with its lane's last sequence.
    const int64_t others = shortage.resource == kDeviceBytes ? lane.held[kSeats] : 0;
    return std::tuple(lane.priority, is_above(lane), -others, sequence.start);
  };
  for (ScheduledSequence* sequence : shortage.running) {
    if (sequence->lane->tenant == victim->lane->tenant && sequence != shortage.spared &&
        may_go(*sequence) && rank(*sequence) > rank(*victim)) {
      victim = sequence;
    }
  }
  return victim;
}

bool HoldsAny(const ScheduledSequence& sequence, Resource resource) {
  return sequence.lane->held[resource] > 0;
}

}  // namespace

bool IsOwed(const Lanes& lanes, const ScheduledSequence& sequence, Resource resource,
            bool against_other_tenant) {
  const int64_t need = Lanes::NeedOf(sequence, resource);
  return lanes.IsWithinShare(*sequence.lane, resource, need) ||
         (against_other_tenant && lanes.IsWithinShare(*sequence.lane->tenant, resource, need));
}

ScheduledSequence* VictimOfGrowth(const Shortage& shortage) {
  return Choose(shortage, [](const ScheduledSequence&) { return true; });
}

ScheduledSequence* VictimOfShare(const Shortage& shortage, const ScheduledSequence& claimant) {
  const Lanes& lanes = shortage.lanes;
  const Resource resource = shortage.resource;
  const int64_t need = Lanes::NeedOf(claimant, resource);
  const Lane& lane = *claimant.lane;
  const TenantLanes& tenant = *lane.tenant;
  const auto choose = [&](const auto& has_too_much) -> ScheduledSequence* {
    if (lanes.IsWithinShare(tenant, resource, need)) {
      ScheduledSequence* victim = Choose(shortage, [&](const ScheduledSequence& sequence) {
        return HoldsAny(sequence, resource) && has_too_much(*sequence.lane->tenant, tenant);
      });
      if (victim != nullptr) return victim;
    }
    if (!lanes.IsWithinShare(lane, resource, need)) return nullptr;
    return Choose(shortage, [&](const ScheduledSequence& sequence) {
      const Lane& other = *sequence.lane;
      return other.tenant == &tenant && other.priority >= lane.priority &&
             has_too_much(other, lane);
    });
  };
  ScheduledSequence* const victim = choose(
      [&](const auto& other, const Account&) { return !lanes.IsWithinShare(other, resource); });
  if (victim != nullptr || shortage.spared == nullptr ||
      shortage.spared->state != ScheduledSequence::State::kRunning) {
    return victim;
  }
  // The spared sequence may hold so much that the shares of the others do not fit beside it.
  return choose([&](const Account& other, const Account& own) {
    return static_cast<double>(other.held[resource]) / other.weight >
           static_cast<double>(own.held[resource] + need) / own.weight;
  });
}

ScheduledSequence* VictimOfPassing(const Shortage& shortage, const ScheduledSequence& claimant) {
  const auto has_passed = [&](const ScheduledSequence& sequence) {
    return sequence.start > claimant.refused_after;
  };
  Holding held = {};
  absl::flat_hash_set<const AdapterVersion*> adapters;
  const auto add = [&](const ScheduledSequence& sequence) {
    held += {{sequence.blocks, 1, 0}};
    for (const auto& [version, weight] : sequence.adapters) {
      if (adapters.insert(version.get()).second) held[kDeviceBytes] += version->info.bytes;
    }
  };
  add(claimant);
  for (const ScheduledSequence* sequence : shortage.running) {
    if (!has_passed(*sequence)) add(*sequence);
  }
  // Any sequence fits alone, though its estimate may not.
  if (held[kSeats] > 1 &&
      !std::ranges::equal(held, shortage.lanes.capacity(), std::ranges::less_equal())) {
    return nullptr;
  }
  return Choose(shortage, [&](const ScheduledSequence& sequence) {
    return has_passed(sequence) && HoldsAny(sequence, shortage.resource);
  });
}

}  // namespace loraplex
