#include "engine/cache/state_keeper.h"

#include <algorithm>
#include <utility>

namespace loraplex {
namespace {

using Worth = SnapshotPolicy::Worth;

BlockKey SnapshotKey(const PrefixKey& prefix, bool long_context) {
  return {prefix, BlockKey::kRecurrentGroup, long_context};
}

}  // namespace

StateKeeper::StateKeeper(const ModelInfo& model, BlockPool& pool)
    : block_tokens_(model.kv_block_tokens), state_blocks_(model.state_blocks), pool_(pool) {}

bool StateKeeper::HasSnapshot(const PrefixKey& prefix, bool long_context) const {
  return pool_.Find(SnapshotKey(prefix, long_context)) != kNoBlock;
}

void StateKeeper::Start(SequenceStates& sequence, const SequenceTraits& traits,
                        std::span<const PrefixKey> hit, int32_t parting, bool long_context,
                        int64_t room) {
  const auto edge = static_cast<int32_t>(hit.size());
  sequence.planned_ = edge * block_tokens_;
  sequence.prompt_tokens_ = traits.prompt_tokens;
  sequence.long_context_ = long_context;
  sequence.policy_ = {edge, parting, (traits.prompt_tokens - 1) / block_tokens_};
  if (edge > 0) {
    const State snapshot{pool_.Find(SnapshotKey(hit.back(), long_context)), sequence.planned_};
    const bool can_stay = room >= state_blocks_ || pool_.IsUsed(snapshot.bundle);
    pool_.Share(snapshot.bundle);
    if (can_stay) {
      sequence.hit_ = snapshot;
    } else {
      pool_.Withdraw(snapshot.bundle);
      sequence.own_.push_back(snapshot);
    }
  }
  while (std::ssize(sequence.own_) <= traits.revocable_rows) {
    sequence.own_.push_back({pool_.TakeBundle(state_blocks_)});
  }
}

void StateKeeper::Plan(SequenceStates& sequence, int32_t end, int32_t known, Keys keys) {
  std::vector<State>& own = sequence.own_;
  const int32_t first = std::exchange(sequence.planned_, end);
  const int32_t revocable_rows = static_cast<int32_t>(own.size()) - 1;
  // The states of this many tokens and more outlast the step.
  const int32_t kept = std::min(end, std::max(known - revocable_rows, sequence.prompt_tokens_ - 1));

  ChunkStates& chunk = sequence.chunk_;
  chunk.blocks.clear();
  chunk.writes.clear();
  const auto source = std::ranges::find(own, first, &State::tokens);
  const int32_t read = source == own.end() ? sequence.hit_.bundle : source->bundle;
  chunk.read = first == 0 ? kNoState : Name(read, chunk);

  // Only the last row may write the state that is read, so that row chooses first.
  int32_t tokens = end;
  for (; tokens > first && tokens >= kept; --tokens) {
    const bool in_place = tokens == end && source != own.end() && first < kept;
    State& state = in_place ? *source : *std::ranges::min_element(own, {}, &State::tokens);
    const int32_t fresh = TakeForSnapshot(sequence, state.tokens, state.bundle, known, keys);
    state = {fresh == kNoBlock ? state.bundle : fresh, tokens};
    const bool is_read = first > 0 && state.bundle == read;
    chunk.writes.push_back({tokens - 1, is_read ? chunk.read : Name(state.bundle, chunk)});
  }
  for (tokens -= tokens % block_tokens_; tokens > first; tokens -= block_tokens_) {
    const int32_t fresh = TakeForSnapshot(sequence, tokens, kNoBlock, known, keys);
    if (fresh != kNoBlock) chunk.writes.push_back({tokens - 1, Name(fresh, chunk)});
  }
  if (sequence.hit_.bundle != kNoBlock && sequence.hit_.tokens < kept) {
    spent_hits_.push_back(std::exchange(sequence.hit_, {}).bundle);
  }
}

int32_t StateKeeper::TakeForSnapshot(SequenceStates& sequence, int32_t tokens, int32_t bundle,
                                     int32_t known, Keys keys) {
  if (tokens % block_tokens_ != 0) return kNoBlock;
  const int32_t edge = tokens / block_tokens_;
  const int32_t latest = (known - static_cast<int32_t>(sequence.own_.size())) / block_tokens_;
  const Worth worth = sequence.policy_.WorthOf(edge, latest);
  const std::optional<BlockKey> key = MissingKey(sequence, edge, worth, keys);
  if (!key || !HasRoomFor(worth)) return kNoBlock;

  const int32_t fresh = pool_.TakeBundle(state_blocks_);
  const int32_t snapshot = bundle == kNoBlock ? fresh : bundle;
  if (worth == Worth::kSpeculative) speculative_blocks_ += state_blocks_;
  AddSnapshot(sequence, snapshot, *key, edge, worth);
  new_snapshots_.push_back(snapshot);
  return fresh;
}

std::optional<BlockKey> StateKeeper::MissingKey(const SequenceStates& sequence, int32_t edge,
                                                Worth worth, Keys keys) {
  if (worth == Worth::kNothing) return std::nullopt;
  const std::span<const PrefixKey> prefixes = keys();
  if (edge > std::ssize(prefixes)) return std::nullopt;

  const BlockKey key = SnapshotKey(prefixes[edge - 1], sequence.long_context_);
  if (const int32_t cached = pool_.Find(key); cached != kNoBlock) {
    if (worth == Worth::kLikely) pool_.Favor(cached);
    return std::nullopt;
  }
  return promised_.contains(key) ? std::nullopt : std::optional(key);
}

void StateKeeper::AddSnapshot(SequenceStates& sequence, int32_t bundle, const BlockKey& key,
                              int32_t edge, Worth worth) {
  promised_.insert(key);
  if (worth == Worth::kLikely) pool_.Favor(bundle);
  sequence.unvouched_.push_back({pool_.ReceiptFor(bundle), key, edge, worth == Worth::kRolling});
}

// The pool holds unlikely blocks to their share only once they are set aside, and by then one
// step's speculative snapshots could have displaced all that is cached.
bool StateKeeper::HasRoomFor(Worth worth) const {
  if (worth != Worth::kSpeculative) return state_blocks_ <= pool_.available();
  return (speculative_blocks_ + state_blocks_) * BlockPool::kUnlikelyShare <=
         speculative_blocks_ + pool_.available();
}

int32_t StateKeeper::Name(int32_t bundle, ChunkStates& chunk) const {
  const auto name = static_cast<int32_t>(chunk.blocks.size());
  const std::span<const int32_t> others = pool_.BundledWith(bundle);
  chunk.blocks.push_back(bundle);
  chunk.blocks.insert(chunk.blocks.end(), others.begin(), others.end());
  return name;
}

void StateKeeper::EndStep() {
  for (const int32_t bundle : new_snapshots_) pool_.SetAside(bundle);
  for (const int32_t bundle : spent_hits_) pool_.Release(bundle);
  new_snapshots_.clear();
  spent_hits_.clear();
  speculative_blocks_ = 0;
}

// Snapshots stay, since they sum up only final tokens.
bool StateKeeper::Truncate(SequenceStates& sequence, int32_t position) {
  std::vector<State>& own = sequence.own_;
  const bool is_held = position == 0 || position == sequence.hit_.tokens ||
                       std::ranges::count(own, position, &State::tokens) > 0;
  if (own.size() == 1 || !is_held) return false;
  for (State& state : own) {
    if (state.tokens > position) state.tokens = 0;
  }
  sequence.planned_ = position;
  return true;
}

void StateKeeper::Lend(SequenceStates& sequence, int32_t rows) {
  sequence.lent_ += rows;
  for (; rows > 0; --rows) sequence.own_.push_back({pool_.TakeBundle(state_blocks_)});
}

void StateKeeper::TakeBack(SequenceStates& sequence, Keys keys) {
  std::vector<State>& own = sequence.own_;
  const int32_t lent = std::exchange(sequence.lent_, 0);
  std::ranges::sort(own, {}, &State::tokens);
  for (const auto& [bundle, tokens] : std::span(own).first(lent)) {
    const int32_t edge = tokens / block_tokens_;
    const Worth worth =
        tokens % block_tokens_ == 0 ? sequence.policy_.WorthOf(edge, edge) : Worth::kNothing;
    if (const std::optional<BlockKey> key = MissingKey(sequence, edge, worth, keys)) {
      AddSnapshot(sequence, bundle, *key, edge, worth);
      pool_.SetAside(bundle);
    } else {
      pool_.Release(bundle);
    }
  }
  own.erase(own.begin(), own.begin() + lent);
}

bool StateKeeper::ForgoTruncation(SequenceStates& sequence) {
  std::vector<State>& own = sequence.own_;
  if (own.size() == 1) return false;
  std::swap(own.front(), *std::ranges::max_element(own, {}, &State::tokens));
  for (; own.size() > 1; own.pop_back()) pool_.Release(own.back().bundle);
  if (sequence.hit_.bundle != kNoBlock && sequence.hit_.tokens < sequence.planned_) {
    pool_.Release(std::exchange(sequence.hit_, {}).bundle);
  }
  return true;
}

void StateKeeper::Publish(SequenceStates& sequence, int32_t edge) {
  const auto is_vouched = [&](const Snapshot& snapshot) { return snapshot.edge <= edge; };
  for (const Snapshot& snapshot : sequence.unvouched_) {
    if (!is_vouched(snapshot)) continue;
    promised_.erase(snapshot.key);
    const int32_t bundle = pool_.Find(snapshot.receipt);
    if (bundle == kNoBlock) continue;
    pool_.Publish(bundle, snapshot.key);
    if (!snapshot.is_rolling) continue;
    const int32_t passed = pool_.Find(std::exchange(sequence.rolling_, snapshot.receipt));
    if (passed != kNoBlock && !pool_.IsFavored(passed)) pool_.Discard(passed);
  }
  std::erase_if(sequence.unvouched_, is_vouched);
}

void StateKeeper::Free(SequenceStates& sequence) {
  for (const Snapshot& snapshot : sequence.unvouched_) {
    promised_.erase(snapshot.key);
    if (const int32_t bundle = pool_.Find(snapshot.receipt); bundle != kNoBlock) {
      pool_.Discard(bundle);
    }
  }
  if (const int32_t last = pool_.Find(sequence.rolling_); last != kNoBlock) pool_.Favor(last);
  if (sequence.hit_.bundle != kNoBlock) pool_.Release(sequence.hit_.bundle);
  for (const State& state : sequence.own_) pool_.Release(state.bundle);
  sequence = {};
}

}  // namespace loraplex
