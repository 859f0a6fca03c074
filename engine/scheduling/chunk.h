#ifndef LORAPLEX_ENGINE_SCHEDULING_CHUNK_H_
#define LORAPLEX_ENGINE_SCHEDULING_CHUNK_H_

#include <cstdint>

namespace loraplex {

class SequenceCache;

using SequenceId = int64_t;

// A Chunk is the run of one sequence's tokens that a step computes: one token while it decodes, and
// up to the step's budget while it prefills.
struct Chunk {
  SequenceId id = 0;
  int32_t first_position = 0;
  int32_t num_tokens = 0;
  // This has the sequence's block tables and states. It is valid until the sequence is removed or
  // the next step is scheduled.
  const SequenceCache* cache = nullptr;
};

// DraftRows say how many drafted tokens are to follow the one token of a sequence that decodes.
struct DraftRows {
  SequenceId id = 0;
  int32_t rows = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SCHEDULING_CHUNK_H_
