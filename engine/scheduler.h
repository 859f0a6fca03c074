#ifndef LORAPLEX_ENGINE_SCHEDULER_H_
#define LORAPLEX_ENGINE_SCHEDULER_H_

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/block_pool.h"

namespace loraplex {

using SequenceId = int64_t;

// The tokens of one sequence that a step computes.
struct Chunk {
  SequenceId id = 0;
  int32_t first_position = 0;
  int32_t num_tokens = 0;
  // Hold the positions from 0 to the chunk's last. Valid until the sequence is removed or the next
  // step is scheduled.
  std::span<const int32_t> blocks;
};

// Decides which tokens each step computes, and in which KV blocks. It sees only counts.
//
// A step counts as done once it is scheduled: steps run in order, so a later one may read what it
// writes or reuse the blocks that it reads. Not thread-safe.
class Scheduler {
 public:
  Scheduler(int32_t step_tokens, int32_t blocks, int32_t block_tokens);

  // The sequence must fit in the blocks alone, for as long as it grows.
  void Add(SequenceId id, int32_t prompt_tokens);

  // Frees the sequence's blocks. Does nothing if it was removed before.
  void Remove(SequenceId id);

  // Empty only if there is no sequence. A sequence whose chunk reaches its end grows by the token
  // that the step samples.
  std::vector<Chunk> Schedule();

  int32_t waiting() const { return static_cast<int32_t>(waiting_.size()); }
  int32_t used_blocks() const { return pool_.used(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Sequence {
    SequenceId id = 0;
    int32_t known = 0;
    int32_t computed = 0;
    // Empty while it waits.
    std::vector<int32_t> blocks;
  };

  int32_t BlocksFor(int32_t tokens) const { return (tokens - 1) / block_tokens_ + 1; }
  // Starts the next waiting sequence, if there is room for it.
  bool Admit();
  // Gives it blocks for all its known tokens. False if it was itself preempted to make room.
  bool Grow(Sequence& sequence);
  void PreemptYoungest();

  int32_t step_tokens_;
  int32_t block_tokens_;
  BlockPool pool_;
  // Both oldest first.
  std::list<Sequence> running_;
  std::list<Sequence> waiting_;
  absl::flat_hash_map<SequenceId, std::list<Sequence>::iterator> places_;
  int64_t preemptions_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SCHEDULER_H_
