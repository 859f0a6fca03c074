#ifndef LORAPLEX_ENGINE_CACHE_CACHE_GEOMETRY_H_
#define LORAPLEX_ENGINE_CACHE_CACHE_GEOMETRY_H_

#include <algorithm>
#include <cstdint>

#include "engine/executor.h"

namespace loraplex {

// A GroupGeometry says which of a sequence's blocks the rows of one cache group read. It counts
// blocks from the sequence's start, and knows nothing of their ids.
struct GroupGeometry {
  int32_t block_tokens = 1;
  // This is CacheGroupInfo::window.
  int32_t window = 0;

  bool slides() const { return window > 0; }

  // Returns the first block that the row at `position` reads. No later row reads an earlier one.
  int32_t FirstBlockRead(int32_t position) const {
    return slides() ? std::max(position - (window - 1), 0) / block_tokens : 0;
  }

  // Returns the most blocks that `rows` consecutive rows read, in a sequence of `blocks` blocks.
  int32_t MostBlocksRead(int32_t rows, int32_t blocks) const;
};

// Returns the length of the longest sequence that the model can compute when it has the KV cache to
// itself. That is 0 if the cache cannot hold a block for each cache group and a recurrent state.
int32_t MaxContextTokens(const ModelInfo& model);

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_CACHE_GEOMETRY_H_
