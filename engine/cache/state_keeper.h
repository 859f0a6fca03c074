#ifndef LORAPLEX_ENGINE_CACHE_STATE_KEEPER_H_
#define LORAPLEX_ENGINE_CACHE_STATE_KEEPER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "engine/cache/block_pool.h"
#include "engine/cache/snapshot_policy.h"
#include "engine/executor.h"

namespace loraplex {

// SequenceTraits are what the cache must know of a sequence beyond its length and its keys.
struct SequenceTraits {
  int32_t prompt_tokens = 0;
  // The rows of this many of its last known tokens may have to be computed again, though never one
  // before the prompt's last. Each costs a recurrent model one more state.
  int32_t revocable_rows = 0;
};

// ChunkStates are the recurrent states that one chunk reads and writes, in the terms of a StepPlan.
struct ChunkStates {
  struct Write {
    // This is the position of the row.
    int32_t position = 0;
    int32_t state = 0;
  };

  // A state is named by the index of its first id here.
  std::vector<int32_t> blocks;
  int32_t read = kNoState;
  std::vector<Write> writes;
};

// SequenceStates are the recurrent states that one sequence holds. Only a StateKeeper changes them.
class SequenceStates {
 public:
  // Returns those of the chunk that was planned last.
  const ChunkStates& chunk() const { return chunk_; }

 private:
  friend class StateKeeper;

  // A State is a bundle of the pool, which sums up the sequence's first `tokens`. With 0 tokens its
  // contents mean nothing.
  struct State {
    int32_t bundle = kNoBlock;
    int32_t tokens = 0;
  };

  // A Snapshot has been set aside, and waits for logits that vouch for it.
  struct Snapshot {
    BlockPool::Receipt receipt;
    BlockKey key;
    int32_t edge = 0;
    bool is_rolling = false;
  };

  // No other sequence sees these. There is one, and one more for each revocable row.
  std::vector<State> own_;
  // So many of those have been lent for the rows of a draft.
  int32_t lent_ = 0;
  // This is the snapshot that the sequence starts from, for as long as it may have to read it.
  State hit_;
  // The next chunk starts at this position.
  int32_t planned_ = 0;
  int32_t prompt_tokens_ = 0;
  bool long_context_ = false;
  SnapshotPolicy policy_;
  std::vector<Snapshot> unvouched_;
  // This is the last rolling snapshot that was published.
  BlockPool::Receipt rolling_;
  ChunkStates chunk_;
};

// A StateKeeper is the part of a CacheManager that serves the recurrent layers. A sequence takes
// all the states that it needs when it starts, and its chunks write over them in turn.
//
// A prefix hit needs a snapshot, which is a state that stays in the prefix cache as it was at a
// block's edge. Either a row in mid-chunk writes one, or the sequence leaves a state of its own
// behind and goes on in a new one, so nothing is ever copied. Snapshots get only the room that is
// left once a step is complete, and are set aside before the next, so they keep no sequence from
// starting or growing. Not thread-safe.
class StateKeeper {
 public:
  // A Keys gives the keys of all the blocks that a sequence has filled with final tokens.
  using Keys = absl::FunctionRef<std::span<const PrefixKey>()>;

  // `pool` must outlive the keeper. If the model has no states, only blocks may be counted.
  StateKeeper(const ModelInfo& model, BlockPool& pool);
  StateKeeper(const StateKeeper&) = delete;

  bool HasSnapshot(const PrefixKey& prefix, bool long_context) const;

  int64_t BlocksToStart(const SequenceTraits& traits) const {
    return int64_t{state_blocks_} * (1 + traits.revocable_rows);
  }

  int64_t BlocksToLend(int32_t rows) const { return int64_t{state_blocks_} * rows; }

  // Starts a sequence from the snapshot of its first `hit.size()` blocks, or from nothing if `hit`
  // is empty. The cache has its KV up to edge `parting`. `room` is how many blocks may be taken
  // beyond BlocksToStart(). If that is too few to preserve the snapshot, the sequence writes over
  // it.
  void Start(SequenceStates& sequence, const SequenceTraits& traits, std::span<const PrefixKey> hit,
             int32_t parting, bool long_context, int64_t room);

  // Works out the chunk() that takes the sequence up to position `end`. The caller first reserves
  // all else that the step needs, then calls this for each of its chunks, and then EndStep().
  void Plan(SequenceStates& sequence, int32_t end, int32_t known, Keys keys);
  void EndStep();

  // Has the next chunk start at `position`. Returns false, and changes nothing, unless the sequence
  // has revocable rows and still holds that state.
  bool Truncate(SequenceStates& sequence, int32_t position);

  // Makes `rows` more rows revocable, until TakeBack(). BlocksToLend() must be available.
  void Lend(SequenceStates& sequence, int32_t rows);

  // Takes as many states as were lent, and leaves the sequence its latest. Those that lie at an
  // edge may become snapshots. It must not be called while a step is being planned.
  void TakeBack(SequenceStates& sequence, Keys keys);

  // Frees the states that the sequence holds only for its revocable rows. Returns whether it had
  // any.
  bool ForgoTruncation(SequenceStates& sequence);

  // Offers the sequence's snapshots up to `edge` to later sequences, unless their places were
  // needed.
  void Publish(SequenceStates& sequence, int32_t edge);

  void Free(SequenceStates& sequence);

 private:
  using State = SequenceStates::State;
  using Snapshot = SequenceStates::Snapshot;

  // Returns a new bundle if the state after `tokens` is to be a snapshot, and else kNoBlock. The
  // snapshot is `bundle`, or the new one if that is kNoBlock.
  int32_t TakeForSnapshot(SequenceStates& sequence, int32_t tokens, int32_t bundle, int32_t known,
                          Keys keys);
  // Returns the key of the snapshot at `edge`, if it is worth having and the cache lacks it.
  std::optional<BlockKey> MissingKey(const SequenceStates& sequence, int32_t edge,
                                     SnapshotPolicy::Worth worth, Keys keys);
  // Has the bundle published under `key`, once logits vouch for it.
  void AddSnapshot(SequenceStates& sequence, int32_t bundle, const BlockKey& key, int32_t edge,
                   SnapshotPolicy::Worth worth);
  bool HasRoomFor(SnapshotPolicy::Worth worth) const;
  // Appends the bundle's blocks to the chunk's, and returns their name there.
  int32_t Name(int32_t bundle, ChunkStates& chunk) const;

  int32_t block_tokens_;
  int32_t state_blocks_;
  BlockPool& pool_;
  // These are the keys of all sequences' unvouched snapshots. Twins must not each write them.
  absl::flat_hash_set<BlockKey> promised_;
  // These three are about the step that is being planned.
  std::vector<int32_t> new_snapshots_;
  std::vector<int32_t> spent_hits_;
  int64_t speculative_blocks_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_STATE_KEEPER_H_
