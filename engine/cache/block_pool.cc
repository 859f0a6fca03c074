#include "engine/cache/block_pool.h"

#include <ranges>

namespace loraplex {

int32_t BlockPool::Take() {
  auto block = static_cast<int32_t>(blocks_.size());
  if (!freed_.empty()) {
    block = freed_.back();
    freed_.pop_back();
  } else if (block < total_) {
    blocks_.emplace_back();
  } else {
    block = idle_.front();
    idle_.pop_front();
    published_.erase(*blocks_[block].key);
  }
  blocks_[block] = {.users = 1};
  return block;
}

std::vector<int32_t> BlockPool::Find(std::span<const BlockKey> keys) const {
  std::vector<int32_t> found;
  for (const BlockKey& key : keys) {
    const auto entry = published_.find(key);
    if (entry == published_.end()) break;
    found.push_back(entry->second);
  }
  return found;
}

void BlockPool::Share(int32_t block) {
  if (blocks_[block].users++ == 0) idle_.erase(blocks_[block].idle_place);
}

void BlockPool::Publish(int32_t block, const BlockKey& key) {
  if (published_.try_emplace(key, block).second) blocks_[block].key = key;
}

// Last to first: a prefix then outlasts its continuations in the cache, and Take() gives the freed
// blocks back in their order, which keeps neighbours together.
void BlockPool::Release(std::span<const int32_t> blocks) {
  for (const int32_t id : std::views::reverse(blocks)) {
    Block& block = blocks_[id];
    if (--block.users > 0) continue;
    if (block.key) {
      block.idle_place = idle_.insert(idle_.end(), id);
    } else {
      freed_.push_back(id);
    }
  }
}

}  // namespace loraplex
