#ifndef LORAPLEX_ENGINE_ADAPTERS_HOST_TIER_H_
#define LORAPLEX_ENGINE_ADAPTERS_HOST_TIER_H_

#include <cstdint>
#include <map>
#include <vector>

#include "engine/adapters/adapter_version.h"

namespace loraplex {

// Decides which versions stay in host memory, and who gets to use them when. Requests are served in
// the order of their arrival. When the oldest lacks room, those behind it may still use what is in
// use anyway, except for the versions that are recalled to make that room. Not thread-safe.
//
// It reads nothing itself. Advance() says what to read, and must follow every change.
class HostTier {
 public:
  // The leases that may pass a request that lacks room before one more version is recalled for it.
  static constexpr int kPatience = 64;

  struct Slot;

  struct Resident {
    AdapterRef version;
    // Null once it has been replaced or dropped. It then lasts as long as its leases.
    Slot* slot = nullptr;
    int32_t leases = 0;
    bool pinned = false;
    // In calls of Advance().
    int64_t last_use = 0;
    int64_t last_lease = 0;
    int64_t leased_since = 0;
    int64_t last_recall = -1;

    bool held() const { return leases > 0 || pinned; }
  };

  // One id's place. It must last while it has a resident or a request waits for it.
  struct Slot {
    Resident* resident = nullptr;
    // As of its last read, and 0 before the first.
    int64_t bytes = 0;
    // Set by Advance(), and cleared by whoever has done the read.
    bool reading = false;
  };

  // Later requests have larger ones.
  using Ticket = int64_t;

  struct Decisions {
    // Each of these requests now has a lease on the resident of each of its slots.
    std::vector<Ticket> granted;
    // These could never fit beside the pinned versions.
    std::vector<Ticket> refused;
    std::vector<Slot*> to_read;
  };

  explicit HostTier(int64_t budget) : budget_(budget) {}

  // Asks for all of `slots`, which differ, at once.
  void Request(Ticket ticket, std::vector<Slot*> slots);
  void Cancel(Ticket ticket) { waiters_.erase(ticket); }
  void Release(Resident& resident);

  // Makes `version` the slot's, in place of any other.
  void Install(Slot& slot, AdapterRef version);
  void Drop(Slot& slot);
  void SetPinned(Resident& resident, bool pinned);

  // Also evicts down to the budget, as far as leases and pins allow.
  Decisions Advance(int max_reads);

  // The most bytes that a version of `slot` may have.
  int64_t RoomFor(const Slot& slot) const;

  int32_t residents() const { return static_cast<int32_t>(residents_.size()); }
  int64_t loaded_bytes() const { return loaded_bytes_; }
  int64_t pinned_bytes() const { return pinned_bytes_; }
  int64_t evictions() const { return evictions_; }

 private:
  struct Waiter {
    std::vector<Slot*> slots;
    int64_t overtaken = 0;
  };
  struct Promises;

  bool CanEverFit(const Waiter& waiter) const;
  bool IsRecalled(const Waiter& waiter) const;
  void Grant(const Waiter& waiter);
  void RecallFor(const Waiter& waiter, int64_t missing_bytes);
  void EvictToBudget(const Promises& promises);
  // Keeps the byte counts true across `change`, and frees a resident that nothing can reach.
  template <typename Change>
  void Update(Resident& resident, const Change& change);

  const int64_t budget_;
  std::map<AdapterHandle, Resident> residents_;
  std::map<Ticket, Waiter> waiters_;
  // Whether a version may be marked as recalled.
  bool recalling_ = false;
  int64_t loaded_bytes_ = 0;
  int64_t held_bytes_ = 0;
  int64_t pinned_bytes_ = 0;
  int64_t evictions_ = 0;
  int64_t round_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_HOST_TIER_H_
