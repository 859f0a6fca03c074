#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"

namespace loraplex {

Scheduler::Scheduler(const ModelInfo& model, bool cache_prefixes, int32_t max_running)
    : step_tokens_(model.max_step_tokens),
      max_running_(max_running),
      cache_(model, cache_prefixes),
      device_(model.adapter_device_bytes) {}

void Scheduler::Add(SequenceId id, int32_t prompt_tokens, AdapterMix adapters, absl::Time arrival,
                    int32_t revocable_rows) {
  AdmissionQueue::Place place{.arrival = arrival, .id = id};
  // By ids alone, so that neither new weights nor a new version earn a flood more turns.
  for (const WeightedAdapter& part : adapters) absl::StrAppend(&place.lane, part.version->id, "\n");
  queue_.Add(place);
  sequences_[id] = new_.insert(new_.end(), {std::move(place),
                                            std::move(adapters),
                                            &new_,
                                            prompt_tokens,
                                            {prompt_tokens, revocable_rows}});
}

void Scheduler::Finish(SequenceId id) { MoveTo(*sequences_.at(id), finished_, finished_.end()); }

void Scheduler::GiveBack(SequenceId id, int32_t known) {
  Sequence& sequence = *sequences_.at(id);
  sequence.known = known;
  if (sequence.list == &preempted_) return;
  if (sequence.list != &running_ || !cache_.Truncate(sequence.cache, known - 1)) Restart(sequence);
}

void Scheduler::Publish(SequenceId id, std::span<const PrefixKey> keys, bool long_context) {
  SequenceCache& cache = sequences_.at(id)->cache;
  if (cache.long_context() == long_context) cache_.Publish(cache, keys);
}

void Scheduler::Remove(SequenceId id) {
  const List::iterator sequence = sequences_.extract(id).mapped();
  if (sequence->list == &new_) queue_.Remove(sequence->place);
  if (sequence->list == &running_) device_.Release(sequence->adapters);
  cache_.Free(sequence->cache);
  sequence->list->erase(sequence);
}

bool Scheduler::IsAmongFirst(SequenceId id, int count) const {
  return queue_.IsAmongFirst(sequences_.at(id)->place, count);
}

// A sequence is admitted only when all running ones are served and budget is left. So only the
// youngest can be amid its prefill, the order of age puts decodes first, and each gets a token.
std::vector<Chunk> Scheduler::Schedule(KeysOf keys) {
  DropSpentKv();
  std::vector<Chunk> chunks;
  chunks.reserve(running_.size());
  int32_t budget = step_tokens_;
  Round round{.busy = !running_.empty() || !finished_.empty()};
  for (auto sequence = running_.begin(); budget > 0; ++sequence) {
    if (sequence == running_.end()) {
      if (!Admit(keys, round)) break;
      sequence = std::prev(running_.end());
    }
    const int32_t first = sequence->cache.computed();
    const int32_t wanted = sequence->known - (sequence->waits ? 1 : 0) - first;
    if (wanted == 0) continue;
    const int32_t count = Grow(*sequence, std::min(budget, wanted));
    if (count == 0) break;
    chunks.push_back({sequence->place.id, first, count, &sequence->cache});
    budget -= count;
    // The budget or the cache has cut the chunk short.
    if (count < wanted) break;
    if (!sequence->waits) ++sequence->known;
  }
  for (const Sequence* sequence : round.arriving) device_.Release(sequence->adapters);
  if (cache_.has_states()) PlanStates(chunks, keys);
  return chunks;
}

void Scheduler::PlanStates(std::span<const Chunk> chunks, KeysOf keys) {
  for (const Chunk& chunk : chunks) {
    cache_.PlanStates(sequences_.at(chunk.id)->cache, [&] { return keys(chunk.id).settled; });
  }
  cache_.EndStep();
}

// The youngest goes first, so that those which restart stay in order.
void Scheduler::DropSpentKv() {
  for (auto after = running_.end(); after != running_.begin();) {
    Sequence& sequence = *std::prev(after);
    if (cache_.IsOutgrown(sequence.cache, sequence.known)) {
      Restart(sequence);
    } else {
      cache_.Slide(sequence.cache);
      --after;
    }
  }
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

bool Scheduler::Admit(KeysOf keys, Round& round) {
  if (std::ssize(running_) >= max_running_) return false;
  Sequence* const sequence = NextToStart(round);
  if (sequence == nullptr) return false;
  const auto running = static_cast<int32_t>(running_.size());
  const std::span<const PrefixKey> reusable = keys(sequence->place.id).reusable;
  if (!cache_.Start(sequence->cache, reusable, sequence->known, running, sequence->traits)) {
    return false;
  }
  if (sequence->list == &new_) queue_.Admit(sequence->place);
  MoveTo(*sequence, running_, running_.end());
  return true;
}

int32_t Scheduler::Grow(Sequence& sequence, int32_t rows) {
  const auto reserve = [&] { return cache_.Reserve(sequence.cache, sequence.known, rows); };
  if (const int32_t reserved = reserve(); reserved > 0) return reserved;
  for (Sequence& finished : finished_) cache_.Free(finished.cache);
  while (true) {
    if (const int32_t reserved = reserve(); reserved > 0) return reserved;
    if (running_.size() == 1 && cache_.ForgoTruncation(sequence.cache)) continue;
    Sequence& youngest = running_.back();
    Restart(youngest);
    ++preemptions_;
    if (&youngest == &sequence) return 0;
  }
}

void Scheduler::Restart(Sequence& sequence) {
  cache_.Free(sequence.cache);
  MoveTo(sequence, preempted_, preempted_.begin());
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
