#ifndef LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_
#define LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/sha256.h"

namespace loraplex {

using BlockKey = Sha256Digest;

// Hands out the ids of KV blocks, and is the prefix cache: a block that was published under a key
// can be shared, and keeps its contents after its last release until its place is needed.
//
// A block takes memory once it has been touched. So released blocks without a key go out first,
// then new ones, and only then the cached ones, the least recently used first.
class BlockPool {
 public:
  explicit BlockPool(int32_t blocks) : total_(blocks) {}

  // Those that only the cache keeps are not used, and are available.
  int32_t used() const { return static_cast<int32_t>(blocks_.size() - freed_.size()) - cached(); }
  int32_t available() const { return total_ - used(); }
  int32_t cached() const { return static_cast<int32_t>(idle_.size()); }

  // Requires available() > 0.
  int32_t Take();

  // The blocks of the leading keys that are all published.
  std::vector<int32_t> Find(std::span<const BlockKey> keys) const;
  bool IsUsed(int32_t block) const { return blocks_[block].users > 0; }
  void Share(int32_t block);

  // Of a used block that will not be written again. Does nothing if another has the key.
  void Publish(int32_t block, const BlockKey& key);

  // Takes one sequence's blocks, in its order.
  void Release(std::span<const int32_t> blocks);

 private:
  struct Block {
    int32_t users = 0;
    std::optional<BlockKey> key;
    // While it has a key and no user.
    std::list<int32_t>::iterator idle_place;
  };

  int32_t total_;
  // Those that have been touched.
  std::vector<Block> blocks_;
  std::vector<int32_t> freed_;
  // Least recently used first.
  std::list<int32_t> idle_;
  absl::flat_hash_map<BlockKey, int32_t> published_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_
