// Has the arithmetic of fair shares. A party is a tenant among the tenants, or a lane among the
// lanes of its tenant.

#ifndef LORAPLEX_ENGINE_SCHEDULING_SHARES_H_
#define LORAPLEX_ENGINE_SCHEDULING_SHARES_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace loraplex {

// A Resource is something that a sequence holds for as long as it runs.
enum Resource : uint8_t {
  kKvBlocks,
  // A seat is a place among the sequences that may run at once.
  kSeats,
  // These are the bytes of adapters on a device that has memory of its own.
  kDeviceBytes,
};

// A Holding has an amount of each Resource.
struct Holding : std::array<int64_t, 3> {
  Holding& operator+=(const Holding& other) {
    for (size_t i = 0; i < size(); ++i) (*this)[i] += other[i];
    return *this;
  }
  Holding& operator-=(const Holding& other) {
    for (size_t i = 0; i < size(); ++i) (*this)[i] -= other[i];
    return *this;
  }
};

// An Account says what a party holds, and how many rows it has had.
struct Account {
  double weight = 1;
  Holding held = {};
  // This is the time on its RowClock up to which the party's rows are paid for.
  double served_until = 0;

  // Returns when the party would have had `rows` more. The earliest of these times goes first,
  // which is weighted fair queueing.
  double FinishOf(int32_t rows) const { return served_until + rows / weight; }
};

// A RowClock tells how many rows each unit of weight would have had, if all rows so far had been
// shared exactly between the parties that were there.
class RowClock {
 public:
  // Returns the part of anything that is the party's share.
  double ShareOf(const Account& party) const { return party.weight / total_weight_; }

  // A party joins with neither credit nor debt.
  void Join(Account& party) {
    party.served_until = now_;
    total_weight_ += party.weight;
    ++parties_;
  }

  void Leave(const Account& party) {
    total_weight_ -= party.weight;
    // This clears the errors of rounding.
    if (--parties_ == 0) *this = {};
  }

  void SetWeight(Account& party, double weight) {
    total_weight_ += weight - party.weight;
    party.weight = weight;
  }

  // Says that the party's turn has come. If it is ahead of the clock, then those behind it could
  // not use their shares, and the clock catches up so that they save none for later.
  void GiveTurn(const Account& party) { now_ = std::max(now_, party.served_until); }

  // Counts rows against the party. Of its credit or debt, no more than `max_lag` rows carry over.
  void Charge(Account& party, int32_t rows, double max_lag) {
    const double lag = max_lag / party.weight;
    party.served_until = std::clamp(party.served_until, now_ - lag, now_ + lag);
    party.served_until = party.FinishOf(rows);
    now_ += rows / total_weight_;
  }

 private:
  double now_ = 0;
  double total_weight_ = 0;
  int64_t parties_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SCHEDULING_SHARES_H_
