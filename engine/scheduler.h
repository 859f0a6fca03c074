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
#include "engine/cache/cache_manager.h"
#include "engine/executor.h"

namespace loraplex {

// A Chunk is the run of one sequence's tokens that a step computes: one token while it decodes, and
// up to the step's budget while it prefills.
struct Chunk {
  SequenceId id = 0;
  int32_t first_position = 0;
  int32_t num_tokens = 0;
  // This has the sequence's block tables and states. It is valid until the sequence is removed or
  // the next step is scheduled.
  const SequenceCache* cache = nullptr;
};

// A Scheduler decides which tokens each step computes, and asks a CacheManager for their KV. It
// knows the lengths of sequences but sees no token. When the cache is full it preempts the youngest
// running sequence, which loses its KV and later computes it again.
//
// A step counts as done once it is scheduled: steps run in order, so a later one may read what it
// writes or reuse the memory that it reads.
//
// A step waits for the copies of its adapters to the device. So while other sequences are under
// way, one whose adapters are not there only has their copies started, and is passed until they
// have arrived. Not thread-safe.
class Scheduler {
 public:
  // At most this many waiting sequences have copies on their way. More would only queue behind
  // those, and push adapters off the device early.
  static constexpr int kMaxArriving = 16;

  // These are the keys of a sequence's leading blocks.
  struct Keys {
    // These blocks are full, and hold no stand-in.
    std::span<const PrefixKey> settled;
    // The sequence may take these from the cache. They end before its last known token.
    std::span<const PrefixKey> reusable;
  };
  using KeysOf = absl::FunctionRef<Keys(SequenceId)>;

  // No more than `max_running` sequences run at once.
  explicit Scheduler(const ModelInfo& model, bool cache_prefixes = true,
                     int32_t max_running = INT32_MAX);

  // Queues a sequence. It must stay within MaxContextTokens() as it grows, and its adapters must
  // fit on the device together. A recurrent model must compute it again from a snapshot if it
  // gives back more than `revocable_rows` tokens, or if those would not fit in the whole cache.
  void Add(SequenceId id, int32_t prompt_tokens, AdapterMix adapters, absl::Time arrival,
           int32_t revocable_rows = 0);

  // Says that the sequence's last chunk was just scheduled. It keeps its blocks for Publish(),
  // unless a running sequence needs them.
  void Finish(SequenceId id);

  // Says whether the sequence waits for something that its next token depends on. While it waits,
  // no chunk reaches its last known token, so no step samples for it. It keeps its blocks.
  void SetWaits(SequenceId id, bool waits) { sequences_.at(id)->waits = waits; }

  // Takes back the tokens that scheduled steps sample beyond the sequence's first `known`, even
  // after Finish(). Its next chunk ends with the last of the `known` once more.
  void GiveBack(SequenceId id, int32_t known);

  // Offers the sequence's leading blocks to later sequences, as far as they are complete. The
  // caller vouches for KV that was computed under `long_context`, so nothing is offered if the
  // sequence has dropped that since.
  void Publish(SequenceId id, std::span<const PrefixKey> keys, bool long_context);

  // Frees what the sequence holds.
  void Remove(SequenceId id);

  // Returns the chunks of the next step. There are none only if there is no sequence, or until
  // the finished ones are removed or those that wait go on. A sequence whose chunk reaches its end
  // grows by the token that the step samples.
  std::vector<Chunk> Schedule(KeysOf keys);

  // Returns the moves that Schedule() has decided. The caller makes them after each call of it, in
  // order, and before that call's step.
  std::vector<AdapterMoves> TakeAdapterMoves() { return device_.TakeMoves(); }

  // Returns whether fewer than `count` sequences wait before this one in its lane. It must not have
  // started.
  bool IsAmongFirst(SequenceId id, int count) const;

  int32_t waiting() const { return static_cast<int32_t>(new_.size() + preempted_.size()); }
  const CacheManager& cache() const { return cache_; }
  const DeviceTier& device() const { return device_; }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    AdmissionQueue::Place place;
    AdapterMix adapters;
    // This is the list that the sequence is in.
    std::list<Sequence>* list = nullptr;
    // This counts its prompt and the tokens that scheduled steps sample for it.
    int32_t known = 0;
    SequenceTraits traits;
    SequenceCache cache;
    // This is what SetWaits() said last.
    bool waits = false;
  };
  using List = std::list<Sequence>;

  // A Round is the state of one call of Schedule().
  struct Round {
    // This is set if a step that waited for a copy would hold up other sequences.
    bool busy = false;
    // These waiting sequences hold their adapters until the round ends, so that none that is later
    // in turn takes their room. They hold nothing between rounds.
    std::vector<const Sequence*> arriving;
  };

  // Takes from the running sequences the KV that their next rows cannot use.
  void DropSpentKv();
  // Returns where the sequence's adapters are, and starts their copies if it is to wait for them.
  AdmissionQueue::Standing StandingOf(const Sequence& sequence, Round& round);
  Sequence* NextToStart(Round& round);
  // Starts the next waiting sequence, if there is room for it.
  bool Admit(KeysOf keys, Round& round);
  // Reserves up to `rows` rows, and preempts younger sequences if not even one fits. Returns how
  // many it got, which is 0 if the sequence was itself preempted.
  int32_t Grow(Sequence& sequence, int32_t rows);
  void PlanStates(std::span<const Chunk> chunks, KeysOf keys);
  // Frees a running sequence's KV, and puts it first in line to compute that again.
  void Restart(Sequence& sequence);
  void MoveTo(Sequence& sequence, List& list, List::iterator before);

  int32_t step_tokens_;
  int32_t max_running_;
  CacheManager cache_;
  DeviceTier device_;
  // This orders `new_`.
  AdmissionQueue queue_;
  List new_;
  // Running sequences are in the order in which they started. Those that lost their KV start again
  // from the front of `preempted_`, before any new one.
  List running_;
  List preempted_;
  List finished_;
  absl::flat_hash_map<SequenceId, List::iterator> sequences_;
  int64_t preemptions_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SCHEDULER_H_
