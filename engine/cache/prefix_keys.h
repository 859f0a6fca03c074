#ifndef LORAPLEX_ENGINE_CACHE_PREFIX_KEYS_H_
#define LORAPLEX_ENGINE_CACHE_PREFIX_KEYS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/block_pool.h"
#include "engine/submission.h"

namespace loraplex {

// The keys of one sequence's full KV blocks. Each is a SHA-256 over all that the block's contents
// depend on: the salt, the tokens up to its end, and the adapters of the positions up to its end.
class PrefixKeys {
 public:
  PrefixKeys() = default;
  PrefixKeys(const SequenceRequest& request, int32_t block_tokens);

  // The keys of the blocks that `tokens`, the start of the sequence, fill. They are worked out
  // once. Valid until the next call.
  std::span<const BlockKey> Of(std::span<const int32_t> tokens);

 private:
  int32_t block_tokens_ = 1;
  int32_t adapters_from_ = 0;
  std::string mix_digest_;
  BlockKey root_ = {};
  std::vector<BlockKey> keys_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_PREFIX_KEYS_H_
