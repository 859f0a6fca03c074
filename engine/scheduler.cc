#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"

namespace loraplex {

Scheduler::Scheduler(const ModelInfo& model)
    : step_tokens_(model.max_step_tokens),
      block_tokens_(model.kv_block_tokens),
      pool_(model.kv_blocks),
      device_(model.adapter_device_bytes) {}

void Scheduler::Add(SequenceId id, int32_t prompt_tokens, AdapterMix adapters, absl::Time arrival) {
  AdmissionQueue::Place place{.arrival = arrival, .id = id};
  // By ids alone, so that neither new weights nor a new version earn a flood more turns.
  for (const WeightedAdapter& part : adapters) absl::StrAppend(&place.lane, part.version->id, "/");
  queue_.Add(place);
  sequences_[id] =
      new_.insert(new_.end(), {std::move(place), std::move(adapters), &new_, prompt_tokens});
}

void Scheduler::Finish(SequenceId id) { MoveTo(*sequences_.at(id), finished_, finished_.end()); }

void Scheduler::Publish(SequenceId id, std::span<const BlockKey> keys) {
  Sequence& sequence = *sequences_.at(id);
  const auto complete = std::min<int64_t>(std::ssize(keys), sequence.computed / block_tokens_);
  for (int32_t& i = sequence.published; i < complete; ++i)
    pool_.Publish(sequence.blocks[i], keys[i]);
}

void Scheduler::Remove(SequenceId id) {
  const List::iterator sequence = sequences_.extract(id).mapped();
  if (sequence->list == &new_) queue_.Remove(sequence->place);
  if (sequence->list == &running_) device_.Release(sequence->adapters);
  ReleaseBlocks(*sequence);
  sequence->list->erase(sequence);
}

bool Scheduler::IsAmongFirst(SequenceId id, int count) const {
  return queue_.IsAmongFirst(sequences_.at(id)->place, count);
}

// A sequence is admitted only when all running ones are served and budget is left. So only the
// youngest can be amid its prefill, the order of age puts decodes first, and each gets a token.
std::vector<Chunk> Scheduler::Schedule(ReusableKeys reusable) {
  std::vector<Chunk> chunks;
  chunks.reserve(running_.size());
  int32_t budget = step_tokens_;
  Round round{.busy = !running_.empty() || !finished_.empty()};
  for (auto sequence = running_.begin(); budget > 0; ++sequence) {
    if (sequence == running_.end()) {
      if (!Admit(reusable, round)) break;
      sequence = std::prev(running_.end());
    }
    if (!Grow(*sequence)) break;
    const int32_t first = sequence->computed;
    const int32_t count = std::min(budget, sequence->known - first);
    const std::span<const int32_t> blocks = sequence->blocks;
    chunks.push_back({sequence->place.id, first, count, blocks.first(BlocksFor(first + count))});
    budget -= count;
    sequence->computed += count;
    if (sequence->computed == sequence->known) ++sequence->known;
  }
  for (const Sequence* sequence : round.arriving) device_.Release(sequence->adapters);
  return chunks;
}

AdmissionQueue::Standing Scheduler::StandingOf(const Sequence& sequence, Round& round) {
  using enum AdmissionQueue::Standing;
  if (!device_.Fits(sequence.adapters)) return kNoRoom;
  if (!round.busy || device_.HasArrived(sequence.adapters)) return kReady;
  if (std::ssize(round.arriving) < kMaxArriving &&
      std::ranges::count(round.arriving, &sequence) == 0) {
    round.arriving.push_back(&sequence);
    device_.Hold(sequence.adapters);
  }
  return kArriving;
}

Scheduler::Sequence* Scheduler::NextToStart(Round& round) {
  if (!preempted_.empty()) {
    const bool ready = StandingOf(preempted_.front(), round) == AdmissionQueue::Standing::kReady;
    return ready ? &preempted_.front() : nullptr;
  }
  const std::optional<SequenceId> next =
      queue_.Next([&](SequenceId id) { return StandingOf(*sequences_.at(id), round); });
  return next ? &*sequences_.at(*next) : nullptr;
}

bool Scheduler::Admit(ReusableKeys reusable, Round& round) {
  Sequence* const sequence = NextToStart(round);
  if (sequence == nullptr) return false;
  std::vector<int32_t> hits = pool_.Find(reusable(sequence->place.id));
  const auto shared = std::ranges::count_if(hits, [this](int32_t b) { return pool_.IsUsed(b); });
  // Without a spare block for each running sequence, the next to grow would undo this prefill.
  if (BlocksFor(sequence->known) - shared + std::ssize(running_) > pool_.available()) return false;

  if (sequence->list == &new_) queue_.Admit(sequence->place);
  MoveTo(*sequence, running_, running_.end());
  for (const int32_t block : hits) pool_.Share(block);
  sequence->published = static_cast<int32_t>(hits.size());
  sequence->computed = sequence->published * block_tokens_;
  sequence->blocks = std::move(hits);
  return true;
}

bool Scheduler::Grow(Sequence& sequence) {
  while (std::ssize(sequence.blocks) < BlocksFor(sequence.known)) {
    if (pool_.available() == 0) {
      for (Sequence& finished : finished_) ReleaseBlocks(finished);
    }
    if (pool_.available() > 0) {
      sequence.blocks.push_back(pool_.Take());
      continue;
    }
    Sequence& youngest = running_.back();
    ReleaseBlocks(youngest);
    MoveTo(youngest, preempted_, preempted_.begin());
    ++preemptions_;
    if (&youngest == &sequence) return false;
  }
  return true;
}

void Scheduler::ReleaseBlocks(Sequence& sequence) {
  pool_.Release(sequence.blocks);
  sequence.blocks.clear();
  sequence.computed = 0;
}

// Between rounds, only running sequences hold their adapters on the device.
void Scheduler::MoveTo(Sequence& sequence, List& list, List::iterator before) {
  if (sequence.list == &running_) device_.Release(sequence.adapters);
  if (&list == &running_) {
    device_.Hold(sequence.adapters);
    device_.Await(sequence.adapters);
  }
  list.splice(before, *std::exchange(sequence.list, &list), sequences_.at(sequence.place.id));
}

}  // namespace loraplex
