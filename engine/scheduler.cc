#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>

namespace loraplex {

Scheduler::Scheduler(int32_t step_tokens, int32_t blocks, int32_t block_tokens)
    : step_tokens_(step_tokens), block_tokens_(block_tokens), pool_(blocks) {}

void Scheduler::Add(SequenceId id, int32_t prompt_tokens) {
  places_[id] = waiting_.insert(waiting_.end(), {.id = id, .known = prompt_tokens});
}

void Scheduler::Remove(SequenceId id) {
  const auto place = places_.find(id);
  if (place == places_.end()) return;
  const auto sequence = place->second;
  places_.erase(place);
  pool_.Free(sequence->blocks);
  (sequence->blocks.empty() ? waiting_ : running_).erase(sequence);
}

// A sequence is admitted only when all running ones are served and budget is left. So only the
// youngest can be amid its prefill, the order of age puts decodes first, and each gets a token.
std::vector<Chunk> Scheduler::Schedule() {
  std::vector<Chunk> chunks;
  chunks.reserve(running_.size());
  int32_t budget = step_tokens_;
  for (auto sequence = running_.begin(); budget > 0; ++sequence) {
    if (sequence == running_.end()) {
      if (!Admit()) break;
      sequence = std::prev(running_.end());
    }
    if (!Grow(*sequence)) break;
    const int32_t first = sequence->computed;
    const int32_t count = std::min(budget, sequence->known - first);
    const std::span<const int32_t> blocks = sequence->blocks;
    chunks.push_back({sequence->id, first, count, blocks.first(BlocksFor(first + count))});
    budget -= count;
    sequence->computed += count;
    if (sequence->computed == sequence->known) ++sequence->known;
  }
  return chunks;
}

bool Scheduler::Admit() {
  if (waiting_.empty()) return false;
  // Without a spare block for each running sequence, the next to grow would undo this prefill.
  if (BlocksFor(waiting_.front().known) + std::ssize(running_) > pool_.available()) return false;
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

bool Scheduler::Grow(Sequence& sequence) {
  while (std::ssize(sequence.blocks) < BlocksFor(sequence.known)) {
    if (pool_.available() > 0) {
      sequence.blocks.push_back(pool_.Take());
      continue;
    }
    const bool is_youngest = &sequence == &running_.back();
    PreemptYoungest();
    if (is_youngest) return false;
  }
  return true;
}

void Scheduler::PreemptYoungest() {
  Sequence& sequence = running_.back();
  pool_.Free(sequence.blocks);
  sequence.blocks.clear();
  sequence.computed = 0;
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

}  // namespace loraplex
