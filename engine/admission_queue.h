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

// An AdmissionQueue orders the sequences that have not started. Those of one adapter or mix wait in
// one lane, oldest first. The lane that has gone longest without a turn is next, so a flood in one
// lane delays another by one admission at most. Not thread-safe.
class AdmissionQueue {
 public:
  // A lane may be passed this often while the device has no room for its adapters. Passing keeps
  // batches full; the limit lets the running sequences drain.
  static constexpr int kPatience = 32;

  struct Place {
    // The base model's lane has the empty name.
    std::string lane;
    absl::Time arrival;
    SequenceId id = 0;
  };

  // A Standing says whether a sequence's adapters are on the device, on their way, or without room.
  enum class Standing { kReady, kArriving, kNoRoom };

  void Add(const Place& place);
  void Remove(const Place& place);

  // Asks about each lane's oldest sequence, in the order of the lanes' turns, and returns the first
  // that is ready. The lanes that are passed keep their places.
  std::optional<SequenceId> Next(absl::FunctionRef<Standing(SequenceId)> standing_of) const;

  // Removes what Next() gave, and ends its lane's turn.
  void Admit(const Place& place);

  // Returns whether fewer than `count` sequences are before this one in its lane.
  bool IsAmongFirst(const Place& place, int count) const;

 private:
  struct Lane {
    std::string name;
    std::set<std::pair<absl::Time, SequenceId>> waiting;
    int passed = 0;
  };

  // The lanes are in the order of their turns, and none is empty.
  std::list<Lane> lanes_;
  absl::flat_hash_map<std::string, std::list<Lane>::iterator> by_name_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADMISSION_QUEUE_H_
