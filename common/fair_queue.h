#ifndef LORAPLEX_COMMON_FAIR_QUEUE_H_
#define LORAPLEX_COMMON_FAIR_QUEUE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"

namespace loraplex {

// A FairQueue orders the items of several tenants. Tenants that have many take turns in proportion
// to their weights, and one that has had none for a while comes after at most one item of each
// other. This is start-time fair queueing, with the first turn's start as the clock.
//
// Each item is also in a lane of its tenant, which is any number that the caller picks. A lane's
// items keep their order, and the lanes use their tenant's turns in rounds, one item each. An empty
// lane joins the next round. Not thread-safe.
template <typename Item>
class FairQueue {
 public:
  // A Ticket names an item. No two items of a queue ever get the same one.
  using Ticket = int64_t;

  // `weight` must be positive.
  Ticket Push(std::string_view tenant_name, double weight, Item item, size_t lane_id = 0) {
    if (turns_.empty()) tenants_.clear();
    const Ticket ticket = ++pushes_;
    Tenant& tenant = tenants_[tenant_name];
    const double now = turns_.empty() ? 0 : turns_.begin()->first.first;
    const Turn turn(std::max(tenant.next_start, now), ticket);
    tenant.next_start = turn.first + 1 / weight;
    tenant.turns.push_back(turn);
    turns_.emplace(turn, &tenant);

    Lane& lane = tenant.lanes[lane_id];
    const int64_t round = tenant.items.empty() ? 0 : tenant.items.begin()->first.first;
    lane.last_round = std::max(lane.last_round, round) + 1;
    ++lane.items;
    tenant.items.emplace(std::pair(lane.last_round, ticket), std::move(item));
    places_[ticket] = {&tenant, lane_id, lane.last_round};
    return ticket;
  }

  // Takes the first item. The queue must not be empty.
  Item Pop() {
    return Take(turns_.begin()->second->items.begin()->first.second, /*uses_turn=*/true);
  }

  // Drops the item, if it is still there. That costs its tenant a turn only if the item was the
  // tenant's first and has seen another arrive. So a request that needs no wait is free.
  void Erase(Ticket ticket) {
    const auto place = places_.find(ticket);
    if (place == places_.end()) return;
    Take(ticket, ticket != pushes_ && place->second.tenant->items.begin()->first.second == ticket);
  }

  // Returns all items in their order. Each pointer is valid until its own item leaves.
  std::vector<std::pair<Ticket, Item*>> InOrder() {
    std::vector<std::pair<Ticket, Item*>> order;
    order.reserve(turns_.size());
    for (const auto& [turn, tenant] : turns_) {
      if (turn == tenant->turns.front()) tenant->cursor = tenant->items.begin();
      order.emplace_back(tenant->cursor->first.second, &tenant->cursor->second);
      ++tenant->cursor;
    }
    return order;
  }

 private:
  // A Turn is a start time, and a ticket that breaks ties.
  using Turn = std::pair<double, Ticket>;
  // A tenant's items are sorted by their rounds.
  using Items = std::map<std::pair<int64_t, Ticket>, Item>;

  struct Lane {
    int64_t items = 0;
    int64_t last_round = 0;
  };

  // A tenant has as many turns as items, but no turn belongs to a certain item.
  struct Tenant {
    double next_start = 0;
    std::deque<Turn> turns;
    Items items;
    absl::flat_hash_map<size_t, Lane> lanes;
    // Only InOrder() uses this.
    typename Items::iterator cursor;
  };

  struct Place {
    Tenant* tenant = nullptr;
    size_t lane = 0;
    int64_t round = 0;
  };

  Item Take(Ticket ticket, bool uses_turn) {
    const Place place = places_.at(ticket);
    places_.erase(ticket);
    Tenant& tenant = *place.tenant;
    if (uses_turn) {
      turns_.erase(tenant.turns.front());
      tenant.turns.pop_front();
    } else {
      tenant.next_start = tenant.turns.back().first;
      turns_.erase(tenant.turns.back());
      tenant.turns.pop_back();
    }
    if (--tenant.lanes[place.lane].items == 0) tenant.lanes.erase(place.lane);
    return std::move(tenant.items.extract(std::pair(place.round, ticket)).mapped());
  }

  absl::node_hash_map<std::string, Tenant> tenants_;
  std::map<Turn, Tenant*> turns_;
  absl::flat_hash_map<Ticket, Place> places_;
  Ticket pushes_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_FAIR_QUEUE_H_
