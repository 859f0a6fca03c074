#ifndef LORAPLEX_ENGINE_ADMISSION_QUEUE_H_
#define LORAPLEX_ENGINE_ADMISSION_QUEUE_H_

#include <cstdint>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace loraplex {

using SequenceId = int64_t;

// Orders the sequences that have not started. Each adapter has a lane, and the lane that has gone
// longest without a turn is next, so a flood in one lane delays another by one admission at most.
// Not thread-safe.
class AdmissionQueue {
 public:
  // How often a lane may be passed while the device has no room for its adapters. Passing keeps
  // batches full; the limit lets the running sequences drain.
  static constexpr int kPatience = 32;

  struct Place {
    // Empty for the base model.
    std::string lane;
    absl::Time arrival;
    SequenceId id = 0;
  };

  // Where the adapters of a sequence stand with the device.
  enum class Standing { kReady, kArriving, kNoRoom };

  void Add(const Place& place);
  void Remove(const Place& place);

  // The first, in turn, of the lanes' oldest sequences that is ready. Lanes are asked about in
  // turn, and those that are passed keep their places.
  std::optional<SequenceId> Next(absl::FunctionRef<Standing(SequenceId)> standing_of) const;

  // Removes what Next() gave, and ends its lane's turn.
  void Admit(const Place& place);

  // Whether fewer than `count` are before it in its lane.
  bool IsAmongFirst(const Place& place, int count) const;

 private:
  struct Lane {
    std::string name;
    std::set<std::pair<absl::Time, SequenceId>> waiting;
    int passed = 0;
  };

  // In turn. None is empty.
  std::list<Lane> lanes_;
  absl::flat_hash_map<std::string, std::list<Lane>::iterator> by_name_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADMISSION_QUEUE_H_
