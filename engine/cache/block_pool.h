#ifndef LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_
#define LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_

#include <cstdint>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/sha256.h"
#include "engine/step.h"

namespace loraplex {

// A PrefixKey names a sequence's start, up to the end of one of its blocks. See PrefixKeys.
using PrefixKey = Sha256Digest;

// A BlockKey names what a block holds: blocks with equal keys can stand in for each other.
struct BlockKey {
  PrefixKey prefix = {};
  int32_t group = 0;
  bool long_context = false;

  bool operator==(const BlockKey&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const BlockKey& key) {
    return Hash::combine(std::move(hash), key.prefix, key.group, key.long_context);
  }
};

// A BlockPool hands out the ids of KV blocks, and is the prefix cache. A block is in one of three
// states: it is used by sequences, it is free, or it is cached, which means that nobody uses it but
// it keeps its contents until its place is needed. A block that was published under a key can be
// found and shared, whether it is used or cached.
//
// A block takes memory once it has been touched. So free blocks go out first, then untouched ones,
// and only then cached ones, the least recently used first. The exception is a block that was set
// aside and never favored. A long sequence leaves many of those and few are ever hit, so they go
// first whenever they make up more than a quarter of the cached blocks. Not thread-safe.
class BlockPool {
 public:
  // A Receipt lets a sequence find a block that it set aside, for as long as its contents last.
  struct Receipt {
    int32_t block = kNoBlock;
    int64_t generation = 0;
  };

  explicit BlockPool(int32_t blocks) : total_(blocks) {}

  int32_t used() const { return static_cast<int32_t>(blocks_.size() - freed_.size()) - cached(); }
  int32_t cached() const { return static_cast<int32_t>(likely_.size() + unlikely_.size()); }
  // Every block that is not used is available, cached ones included.
  int32_t available() const { return total_ - used(); }

  // Returns a block to write, whose one user is the caller. It requires available() > 0.
  int32_t Take();

  // These return kNoBlock if no block has the contents.
  int32_t Find(const BlockKey& key) const;
  int32_t Find(const Receipt& receipt) const;

  bool IsUsed(int32_t block) const { return blocks_[block].users > 0; }
  bool IsPublished(int32_t block) const { return blocks_[block].key.has_value(); }

  // Adds a user to a published block, and favors it.
  void Share(int32_t block);

  // Gives a key to a block that has none and will not be written again, unless another block has
  // that key. Returns whichever block has the key afterwards.
  int32_t Publish(int32_t block, const BlockKey& key);

  // Takes a user from the block. After its last one it is cached if it has a key, and else free.
  void Release(int32_t block);

  // Does as Release(), except that a block without a key is cached too. The caller must then
  // publish or discard it, if the receipt still finds it.
  Receipt SetAside(int32_t block);

  // Frees a block that was set aside and has no key.
  void Discard(int32_t block);

  // Says that a used or cached block is likely to be hit. This counts as a use of it.
  void Favor(int32_t block);

 private:
  using Queue = std::list<int32_t>;

  struct Block {
    int32_t users = 0;
    bool favored = false;
    // This grows whenever the block's contents are given up.
    int64_t generation = 0;
    std::optional<BlockKey> key;
    // These three have a meaning only while the block is cached.
    bool likely = false;
    int64_t cached_at = 0;
    Queue::iterator place;
  };

  void Enqueue(int32_t id, bool likely);
  void Dequeue(int32_t id);
  int32_t NextToEvict() const;
  void Free(int32_t id);

  int32_t total_;
  // This has an entry for each block that has been touched.
  std::vector<Block> blocks_;
  std::vector<int32_t> freed_;
  // Each cached block is in one of these queues, which start with the least recently used.
  Queue likely_;
  Queue unlikely_;
  int64_t clock_ = 0;
  absl::flat_hash_map<BlockKey, int32_t> published_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_
