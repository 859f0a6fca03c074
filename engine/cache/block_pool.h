#ifndef LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_
#define LORAPLEX_ENGINE_CACHE_BLOCK_POOL_H_

#include <cstdint>
#include <list>
#include <optional>
#include <span>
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
  // This is the `group` of a recurrent state.
  static constexpr int32_t kRecurrentGroup = -1;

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
// first whenever they make up more than a quarter of the cached blocks.
//
// A bundle is several blocks that are of use only together. Its first block stands for it in every
// call, and the others share that one's fate. All of them count as used or cached. Not thread-safe.
class BlockPool {
 public:
  // A Receipt lets a sequence find a block that it set aside, for as long as its contents last.
  struct Receipt {
    int32_t block = kNoBlock;
    int64_t generation = 0;
  };

  // Blocks that are unlikely to be hit keep one part in this many of the cache.
  static constexpr int64_t kUnlikelyShare = 4;

  explicit BlockPool(int32_t blocks) : total_(blocks) {}

  int32_t used() const { return static_cast<int32_t>(blocks_.size() - freed_.size()) - cached(); }
  int32_t cached() const { return likely_.blocks + unlikely_.blocks; }
  // Every block that is not used is available, cached ones included.
  int32_t available() const { return total_ - used(); }

  // Returns a block to write, whose one user is the caller. It requires available() > 0.
  int32_t Take();

  // Does as Take() for a bundle of `blocks` blocks, which must be available.
  int32_t TakeBundle(int32_t blocks);

  // Returns the blocks of a bundle after its first.
  std::span<const int32_t> BundledWith(int32_t block) const { return blocks_[block].bundled; }

  // These return kNoBlock if no block has the contents.
  int32_t Find(const BlockKey& key) const;
  int32_t Find(const Receipt& receipt) const;

  bool IsUsed(int32_t block) const { return blocks_[block].users > 0; }
  bool IsPublished(int32_t block) const { return blocks_[block].key.has_value(); }
  bool IsFavored(int32_t block) const { return blocks_[block].favored; }
  Receipt ReceiptFor(int32_t block) const { return {block, blocks_[block].generation}; }

  // Adds a user to a published block, and favors it.
  void Share(int32_t block);

  // Gives a key to a block that has none and will not be written again, unless another block has
  // that key. Returns whichever block has the key afterwards.
  int32_t Publish(int32_t block, const BlockKey& key);

  // Takes the key from a block whose one user is the caller, who may then write it.
  void Withdraw(int32_t block);

  // Takes a user from the block. After its last one it is cached if it has a key, and else free.
  void Release(int32_t block);

  // Does as Release(), except that a block without a key is cached too. The caller must then
  // publish or discard it, if the receipt still finds it.
  Receipt SetAside(int32_t block);

  // Frees a cached block.
  void Discard(int32_t block);

  // Says that a used or cached block is likely to be hit. This counts as a use of it.
  void Favor(int32_t block);

 private:
  struct Queue {
    std::list<int32_t> ids;
    // This counts all blocks of each bundle.
    int32_t blocks = 0;
  };

  struct Block {
    int32_t users = 0;
    bool favored = false;
    // This grows whenever the block's contents are given up.
    int64_t generation = 0;
    std::optional<BlockKey> key;
    std::vector<int32_t> bundled;
    // These three have a meaning only while the block is cached.
    bool likely = false;
    int64_t cached_at = 0;
    std::list<int32_t>::iterator place;

    int32_t size() const { return 1 + static_cast<int32_t>(bundled.size()); }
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
