#ifndef LORAPLEX_ENGINE_SCHEDULER_H_
#define LORAPLEX_ENGINE_SCHEDULER_H_

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "engine/adapters/adapter_mix.h"
#include "engine/adapters/device_tier.h"
#include "engine/admission_queue.h"
#include "engine/cache/block_pool.h"
#include "engine/executor.h"

namespace loraplex {

// The tokens of one sequence that a step computes.
struct Chunk {
  SequenceId id = 0;
  int32_t first_position = 0;
  int32_t num_tokens = 0;
  // Hold the positions from 0 to the chunk's last. Valid until the sequence is removed or the next
  // step is scheduled.
  std::span<const int32_t> blocks;
};

// Decides which tokens each step computes, and in which KV blocks. It sees no token.
//
// A step counts as done once it is scheduled: steps run in order, so a later one may read what it
// writes or reuse the memory that it reads.
//
// A step waits for the copies of its adapters to the device. So while other sequences are under
// way, one whose adapters are not there only has their copies started, and is passed until they
// have arrived. Not thread-safe.
class Scheduler {
 public:
  // The most waiting sequences that have copies on their way. More would only queue behind those,
  // and push adapters off the device early.
  static constexpr int kMaxArriving = 16;

  // The keys of the leading blocks that a sequence may take from the cache. They end before its
  // last known token.
  using ReusableKeys = absl::FunctionRef<std::span<const BlockKey>(SequenceId)>;

  explicit Scheduler(const ModelInfo& model);

  // The sequence must fit in the blocks alone, for as long as it grows, and its adapters on the
  // device.
  void Add(SequenceId id, int32_t prompt_tokens, AdapterMix adapters, absl::Time arrival);

  // For a sequence whose last chunk was just scheduled. It keeps its blocks for Publish(), unless a
  // running sequence needs them.
  void Finish(SequenceId id);

  // Offers the sequence's leading blocks to later sequences, as far as it holds them complete.
  void Publish(SequenceId id, std::span<const BlockKey> keys);

  // Frees what the sequence holds.
  void Remove(SequenceId id);

  // Empty only if no sequence waits or runs, or until the finished ones are removed. A sequence
  // whose chunk reaches its end grows by the token that the step samples.
  std::vector<Chunk> Schedule(ReusableKeys reusable);

  // To be done after each Schedule(), in order, and before its step if it gave one.
  std::vector<AdapterMoves> TakeAdapterMoves() { return device_.TakeMoves(); }

  // Of a sequence that has not started: whether fewer than `count` of its adapter's wait before it.
  bool IsAmongFirst(SequenceId id, int count) const;

  int32_t waiting() const { return static_cast<int32_t>(new_.size() + preempted_.size()); }
  const BlockPool& blocks() const { return pool_; }
  const DeviceTier& device() const { return device_; }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    AdmissionQueue::Place place;
    AdapterMix adapters;
    // The one that it is in.
    std::list<Sequence>* list = nullptr;
    int32_t known = 0;
    int32_t computed = 0;
    std::vector<int32_t> blocks;
    // The leading blocks that came from the cache or were offered to it.
    int32_t published = 0;
  };
  using List = std::list<Sequence>;

  // The state of one call of Schedule().
  struct Round {
    // Whether a step that waited for a copy would hold up other sequences.
    bool busy = false;
    // These waiting sequences hold their adapters until the round ends, so that none that is later
    // in turn takes their room. They hold nothing between rounds.
    std::vector<const Sequence*> arriving;
  };

  int32_t BlocksFor(int32_t tokens) const { return (tokens - 1) / block_tokens_ + 1; }
  // It starts the copies of a sequence that is to wait for them.
  AdmissionQueue::Standing StandingOf(const Sequence& sequence, Round& round);
  Sequence* NextToStart(Round& round);
  // Starts the next waiting sequence, if there is room for it.
  bool Admit(ReusableKeys reusable, Round& round);
  // Gives it blocks for all its known tokens. False if it was itself preempted to make room.
  bool Grow(Sequence& sequence);
  void ReleaseBlocks(Sequence& sequence);
  void MoveTo(Sequence& sequence, List& list, List::iterator before);

  int32_t step_tokens_;
  int32_t block_tokens_;
  BlockPool pool_;
  DeviceTier device_;
  // Orders `new_`.
  AdmissionQueue queue_;
  List new_;
  // Both in the order in which they first started.
  List running_;
  List preempted_;
  List finished_;
  absl::flat_hash_map<SequenceId, List::iterator> sequences_;
  int64_t preemptions_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SCHEDULER_H_
