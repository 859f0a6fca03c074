#include "engine/cache/block_pool.h"

namespace loraplex {

int32_t BlockPool::Take() {
  if (freed_.empty() && std::ssize(blocks_) < total_) {
    blocks_.push_back({.users = 1});
    return static_cast<int32_t>(blocks_.size()) - 1;
  }
  if (freed_.empty()) Discard(NextToEvict());
  const int32_t block = freed_.back();
  freed_.pop_back();
  blocks_[block].users = 1;
  return block;
}

// Unlikely blocks keep a share, or in a full cache each would be overwritten at once, and the end
// of a shared system prompt would never get its first hit.
int32_t BlockPool::NextToEvict() const {
  constexpr int64_t kShare = 4;
  if (unlikely_.empty()) return likely_.front();
  if (std::ssize(unlikely_) * kShare > cached()) return unlikely_.front();
  const bool is_older = blocks_[unlikely_.front()].cached_at < blocks_[likely_.front()].cached_at;
  return is_older ? unlikely_.front() : likely_.front();
}

int32_t BlockPool::Find(const BlockKey& key) const {
  const auto entry = published_.find(key);
  return entry == published_.end() ? kNoBlock : entry->second;
}

int32_t BlockPool::Find(const Receipt& receipt) const {
  if (receipt.block == kNoBlock) return kNoBlock;
  return blocks_[receipt.block].generation == receipt.generation ? receipt.block : kNoBlock;
}

void BlockPool::Share(int32_t block) {
  if (blocks_[block].users++ == 0) Dequeue(block);
  blocks_[block].favored = true;
}

int32_t BlockPool::Publish(int32_t block, const BlockKey& key) {
  const auto [entry, is_new] = published_.try_emplace(key, block);
  if (is_new) blocks_[block].key = key;
  return entry->second;
}

void BlockPool::Release(int32_t block) {
  if (--blocks_[block].users > 0) return;
  if (blocks_[block].key) {
    Enqueue(block, /*likely=*/true);
  } else {
    Free(block);
  }
}

BlockPool::Receipt BlockPool::SetAside(int32_t block) {
  if (--blocks_[block].users == 0) Enqueue(block, blocks_[block].favored);
  return {block, blocks_[block].generation};
}

void BlockPool::Discard(int32_t block) {
  Dequeue(block);
  Free(block);
}

void BlockPool::Favor(int32_t block) {
  blocks_[block].favored = true;
  if (IsUsed(block)) return;
  Dequeue(block);
  Enqueue(block, /*likely=*/true);
}

void BlockPool::Enqueue(int32_t id, bool likely) {
  Block& block = blocks_[id];
  Queue& queue = likely ? likely_ : unlikely_;
  block.likely = likely;
  block.cached_at = ++clock_;
  block.place = queue.insert(queue.end(), id);
}

void BlockPool::Dequeue(int32_t id) {
  (blocks_[id].likely ? likely_ : unlikely_).erase(blocks_[id].place);
}

void BlockPool::Free(int32_t id) {
  Block& block = blocks_[id];
  if (block.key) published_.erase(*block.key);
  block = {.generation = block.generation + 1};
  freed_.push_back(id);
}

}  // namespace loraplex
