#ifndef LORAPLEX_ENGINE_BLOCK_POOL_H_
#define LORAPLEX_ENGINE_BLOCK_POOL_H_

#include <cstdint>
#include <span>
#include <vector>

namespace loraplex {

// Hands out the ids of KV blocks. A block takes memory once it has been touched, so freed blocks go
// out again, latest first, before any new one does.
class BlockPool {
 public:
  explicit BlockPool(int32_t blocks) : total_(blocks) {}

  int32_t used() const { return touched_ - static_cast<int32_t>(freed_.size()); }
  int32_t available() const { return total_ - used(); }

  // Requires available() > 0.
  int32_t Take() {
    if (freed_.empty()) return touched_++;
    const int32_t block = freed_.back();
    freed_.pop_back();
    return block;
  }

  // Take() gives them back in the same order, which keeps neighbours together.
  void Free(std::span<const int32_t> blocks) {
    freed_.insert(freed_.end(), blocks.rbegin(), blocks.rend());
  }

 private:
  int32_t total_;
  int32_t touched_ = 0;
  std::vector<int32_t> freed_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_BLOCK_POOL_H_
