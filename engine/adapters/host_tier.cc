#include "engine/adapters/host_tier.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"

namespace loraplex {
namespace {

bool IsHeld(const HostTier::Slot* slot) { return slot->resident && slot->resident->held(); }
bool IsPinned(const HostTier::Slot* slot) { return slot->resident && slot->resident->pinned; }

}  // namespace

// The room set aside, within one Advance(), for the requests that wait only for a read.
struct HostTier::Promises {
  // What `slots` need beyond what is held or promised.
  int64_t Need(const std::vector<Slot*>& wanted) const {
    int64_t need = 0;
    for (const Slot* slot : wanted) need += IsHeld(slot) || slots.contains(slot) ? 0 : slot->bytes;
    return need;
  }
  void Add(const Slot* slot) {
    bytes += !IsHeld(slot) && slots.insert(slot).second ? slot->bytes : 0;
  }
  void Remove(const Slot* slot) { bytes -= slots.erase(slot) > 0 ? slot->bytes : 0; }

  absl::flat_hash_set<const Slot*> slots;
  int64_t bytes = 0;
};

template <typename Change>
void HostTier::Update(Resident& resident, const Change& change) {
  const auto count = [&](int64_t bytes) {
    held_bytes_ += resident.held() ? bytes : 0;
    pinned_bytes_ += resident.pinned ? bytes : 0;
  };
  const int64_t bytes = resident.version->info.bytes;
  count(-bytes);
  change();
  count(bytes);
  if (resident.slot || resident.held()) return;
  loaded_bytes_ -= bytes;
  residents_.erase(AdapterHandle{resident.version->handle});
}

HostTier::Ticket HostTier::Request(std::vector<Slot*> slots, std::string_view tenant, double weight,
                                   size_t lane) {
  return waiters_.Push(tenant, weight, {std::move(slots)}, lane);
}

void HostTier::Release(Resident& resident) {
  resident.last_use = round_;
  Update(resident, [&] { --resident.leases; });
}

void HostTier::Install(Slot& slot, AdapterRef version) {
  Drop(slot);
  slot.bytes = version->info.bytes;
  loaded_bytes_ += slot.bytes;
  slot.resident = &residents_[version->handle];
  *slot.resident = {.version = std::move(version), .slot = &slot, .last_use = round_};
}

void HostTier::Drop(Slot& slot) {
  Resident* const resident = std::exchange(slot.resident, nullptr);
  if (resident == nullptr) return;
  Update(*resident, [&] {
    resident->slot = nullptr;
    resident->pinned = false;
  });
}

void HostTier::SetPinned(Resident& resident, bool pinned) {
  Update(resident, [&] { resident.pinned = pinned; });
}

int64_t HostTier::RoomFor(const Slot& slot) const {
  return budget_ - pinned_bytes_ + (IsPinned(&slot) ? slot.bytes : 0);
}

HostTier::Decisions HostTier::Advance(int max_reads) {
  ++round_;
  Decisions decisions;
  Promises promises;
  Waiter* blocked = nullptr;
  for (const auto& [ticket, next] : waiters_.InOrder()) {
    Waiter& waiter = *next;
    const int64_t need = promises.Need(waiter.slots);
    if (!CanEverFit(waiter)) {
      decisions.refused.push_back(ticket);
      waiters_.Erase(ticket);
    } else if (blocked && (need > 0 || IsRecalled(waiter))) {
      continue;
    } else if (need > 0 && need > budget_ - held_bytes_ - promises.bytes) {
      blocked = &waiter;
      RecallFor(waiter, need - (budget_ - held_bytes_));
    } else if (std::ranges::all_of(waiter.slots, &Slot::resident)) {
      for (const Slot* slot : waiter.slots) promises.Remove(slot);
      Grant(waiter);
      if (blocked) ++blocked->overtaken;
      decisions.granted.push_back(ticket);
      waiters_.Erase(ticket);
    } else {
      for (Slot* slot : waiter.slots) {
        promises.Add(slot);
        if (slot->resident || slot->reading || std::ssize(decisions.to_read) >= max_reads) continue;
        slot->reading = true;
        decisions.to_read.push_back(slot);
      }
    }
  }
  if (std::exchange(recalling_, blocked != nullptr) || recalling_) {
    for (const auto& [handle, resident] : residents_) {
      resident.version->recalled = resident.last_recall == round_;
    }
  }
  EvictToBudget(promises);
  return decisions;
}

bool HostTier::CanEverFit(const Waiter& waiter) const {
  int64_t bytes = 0;
  for (const Slot* slot : waiter.slots) bytes += IsPinned(slot) ? 0 : slot->bytes;
  return bytes <= budget_ - pinned_bytes_;
}

// A version's turn begins with all the requests that wait for it, or each would need a read.
bool HostTier::IsRecalled(const Waiter& waiter) const {
  return std::ranges::any_of(waiter.slots, [this](const Slot* slot) {
    const Resident* resident = slot->resident;
    return resident && resident->last_recall == round_ && resident->leased_since != round_;
  });
}

void HostTier::Grant(const Waiter& waiter) {
  for (const Slot* slot : waiter.slots) {
    Resident& resident = *slot->resident;
    if (resident.leases == 0) resident.leased_since = round_;
    resident.last_lease = round_;
    Update(resident, [&] { ++resident.leases; });
  }
}

// Takes those whose last lease is oldest. They get no new one, so the choice holds in later rounds.
// One of them may serve an endless request, which is why the waiter's age widens the choice.
void HostTier::RecallFor(const Waiter& waiter, int64_t missing_bytes) {
  std::vector<Resident*> candidates;
  for (auto& [handle, resident] : residents_) {
    if (resident.leases == 0 || resident.pinned) continue;
    if (!absl::c_linear_search(waiter.slots, resident.slot)) candidates.push_back(&resident);
  }
  std::ranges::stable_sort(candidates, {}, &Resident::last_lease);
  int64_t spares = waiter.overtaken / kPatience;
  for (Resident* resident : candidates) {
    if (missing_bytes <= 0 && spares-- == 0) break;
    missing_bytes -= resident->version->info.bytes;
    resident->last_recall = round_;
  }
}

// After the read and not before it, so that a broken adapter costs no good one its place.
void HostTier::EvictToBudget(const Promises& promises) {
  while (loaded_bytes_ > budget_) {
    Resident* victim = nullptr;
    for (auto& [handle, resident] : residents_) {
      if (resident.held() || promises.slots.contains(resident.slot)) continue;
      if (victim == nullptr || resident.last_use < victim->last_use) victim = &resident;
    }
    if (victim == nullptr) return;
    Drop(*victim->slot);
    ++evictions_;
  }
}

}  // namespace loraplex
