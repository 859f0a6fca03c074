#include "engine/cache/block_pool.h"

#include <ranges>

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

int32_t BlockPool::TakeBundle(int32_t blocks) {
  const int32_t first = Take();
  std::vector<int32_t> others(blocks - 1);
  for (int32_t& block : others) block = Take();
  blocks_[first].bundled = std::move(others);
  return first;
}

// Unlikely blocks keep a share, or in a full cache each would be overwritten at once, and the end
// of a shared system prompt would never get its first hit.
int32_t BlockPool::NextToEvict() const {
  if (unlikely_.ids.empty()) return likely_.ids.front();
  const int32_t unlikely = unlikely_.ids.front();
  if (unlikely_.blocks * kUnlikelyShare > cached()) return unlikely;
  const int32_t likely = likely_.ids.front();
  return blocks_[unlikely].cached_at < blocks_[likely].cached_at ? unlikely : likely;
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

void BlockPool::Withdraw(int32_t block) {
  Block& withdrawn = blocks_[block];
  published_.erase(*std::exchange(withdrawn.key, std::nullopt));
  withdrawn.favored = false;
  ++withdrawn.generation;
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
  return ReceiptFor(block);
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
  block.place = queue.ids.insert(queue.ids.end(), id);
  queue.blocks += block.size();
}

void BlockPool::Dequeue(int32_t id) {
  const Block& block = blocks_[id];
  Queue& queue = block.likely ? likely_ : unlikely_;
  queue.ids.erase(block.place);
  queue.blocks -= block.size();
}

void BlockPool::Free(int32_t id) {
  Block& block = blocks_[id];
  if (block.key) published_.erase(*block.key);
  for (const int32_t other : block.bundled | std::views::reverse) Free(other);
  block = {.generation = block.generation + 1};
  freed_.push_back(id);
}

}  // namespace loraplex
