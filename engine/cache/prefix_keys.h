#ifndef LORAPLEX_ENGINE_CACHE_PREFIX_KEYS_H_
#define LORAPLEX_ENGINE_CACHE_PREFIX_KEYS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/block_pool.h"
#include "engine/submission.h"

namespace loraplex {

// PrefixKeys works out a key for each of one sequence's full blocks. It is a SHA-256 over all of
// the request that the block's KV depends on: the salt, the tokens up to the block's end, and the
// adapters of those positions.
class PrefixKeys {
 public:
  PrefixKeys() = default;
  PrefixKeys(const SequenceRequest& request, int32_t block_tokens);

  // Returns the keys of the blocks that `tokens`, the start of the sequence, fill. Each key is
  // worked out only once. The span is valid until the next call.
  std::span<const PrefixKey> Of(std::span<const int32_t> tokens);

 private:
  int32_t block_tokens_ = 1;
  int32_t adapters_from_ = 0;
  std::string mix_digest_;
  PrefixKey root_ = {};
  std::vector<PrefixKey> keys_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_PREFIX_KEYS_H_
