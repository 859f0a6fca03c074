#ifndef LORAPLEX_ENGINE_ADAPTERS_HOST_TIER_H_
#define LORAPLEX_ENGINE_ADAPTERS_HOST_TIER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "common/fair_queue.h"
#include "engine/adapters/adapter_version.h"

namespace loraplex {

// A HostTier decides which versions stay in host memory, and who gets to use them when. Requests
// are served in the order of a FairQueue, so tenants and their lanes take turns. When the first
// lacks room, the tier recalls versions that are in use: it grants no new lease on them, so that
// they can be evicted once their leases end. Later requests may still use whatever else is in use
// anyway. Not thread-safe.
//
// It reads nothing itself. Advance() says what to read, and must follow every change.
class HostTier {
 public:
  // This many leases may pass a request that lacks room before one more version is recalled for it.
  static constexpr int kPatience = 64;

  struct Slot;

  // A Resident is a version that is in host memory.
  struct Resident {
    AdapterRef version;
    // The slot is null once the version has been replaced or dropped. The resident then lasts as
    // long as its leases.
    Slot* slot = nullptr;
    int32_t leases = 0;
    bool pinned = false;
    // These four times are counted in calls of Advance().
    int64_t last_use = 0;
    int64_t last_lease = 0;
    int64_t leased_since = 0;
    int64_t last_recall = -1;

    bool held() const { return leases > 0 || pinned; }
  };

  // A Slot is one id's place in the tier. It must last while it has a resident or a request waits
  // for it.
  struct Slot {
    Resident* resident = nullptr;
    // This is the size of the id's version at its last read, and 0 before the first.
    int64_t bytes = 0;
    // Advance() sets this, and whoever has done the read clears it.
    bool reading = false;
  };

  // A Ticket names a request.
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
  Ticket Request(std::vector<Slot*> slots, std::string_view tenant, double weight, size_t lane = 0);
  void Cancel(Ticket ticket) { waiters_.Erase(ticket); }
  void Release(Resident& resident);

  // Makes `version` the slot's, in place of any other.
  void Install(Slot& slot, AdapterRef version);
  void Drop(Slot& slot);
  void SetPinned(Resident& resident, bool pinned);

  // Grants the requests that can be served, and names at most `max_reads` slots to read for others.
  // It also evicts down to the budget, as far as leases and pins allow.
  Decisions Advance(int max_reads);

  // Returns the most bytes that a version of `slot` may have.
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
  FairQueue<Waiter> waiters_;
  // This is set while some version may be marked as recalled.
  bool recalling_ = false;
  int64_t loaded_bytes_ = 0;
  int64_t held_bytes_ = 0;
  int64_t pinned_bytes_ = 0;
  int64_t evictions_ = 0;
  int64_t round_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_HOST_TIER_H_
