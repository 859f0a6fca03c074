// Decides who gives way when a resource is short. These functions change nothing. `running` has the
// running sequences in the order of their starts, and `spared`, which may be null, is never chosen.

#ifndef LORAPLEX_ENGINE_SCHEDULING_PREEMPTION_H_
#define LORAPLEX_ENGINE_SCHEDULING_PREEMPTION_H_

#include <span>

#include "engine/scheduling/lanes.h"
#include "engine/scheduling/shares.h"

namespace loraplex {

struct Shortage {
  const Lanes& lanes;
  std::span<ScheduledSequence* const> running;
  Resource resource;
  const ScheduledSequence* spared = nullptr;
};

// Returns whether a waiting sequence would leave its lane, or else its tenant, within its share.
// The tenant's share counts only if `against_other_tenant`.
bool IsOwed(const Lanes& lanes, const ScheduledSequence& sequence, Resource resource,
            bool against_other_tenant = true);

// Returns the sequence to preempt so that a running one can grow, which may be that one. It is null
// only if none but the spared one runs. The choice falls on a tenant above its share, within that
// on the highest priority, then on a lane above its share, and then on the latest to start.
ScheduledSequence* VictimOfGrowth(const Shortage& shortage);

// Returns the sequence to preempt so that a waiting one gets its share, or null if there is none.
// The claimant's tenant or lane stays within its share, and the victim's holds more for its weight,
// so the victim cannot take the room back.
ScheduledSequence* VictimOfShare(const Shortage& shortage, const ScheduledSequence& claimant);

// Returns a sequence that has started since `claimant` first found no room. It is null unless the
// claimant is sure to fit once all of those have gone.
ScheduledSequence* VictimOfPassing(const Shortage& shortage, const ScheduledSequence& claimant);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SCHEDULING_PREEMPTION_H_
