#ifndef LORAPLEX_ENGINE_CACHE_SNAPSHOT_POLICY_H_
#define LORAPLEX_ENGINE_CACHE_SNAPSHOT_POLICY_H_

#include <cstdint>

namespace loraplex {

// A SnapshotPolicy says at which edges one sequence's recurrent state is worth a place in the
// prefix cache. Edge n lies after the sequence's first n blocks of positions. A state is as large
// as the KV of many blocks, so few edges are chosen.
struct SnapshotPolicy {
  enum class Worth {
    kNothing,
    // The edge lies 1, 2, 4, 8... blocks before the prompt's last one. A prompt with another ending
    // finds such a snapshot no further before the point where it parts than that is from the end.
    kSpeculative,
    // A chat's next turn goes on from this edge, unless decoding passes another.
    kRolling,
    // Others will part from the sequence where it parts from the cache, or will repeat its prompt.
    kLikely,
  };

  // `latest` is the last edge that the sequence has passed for good.
  Worth WorthOf(int32_t edge, int32_t latest) const;

  // The sequence starts from the snapshot at this edge, or from 0.
  int32_t hit = 0;
  // The cache has the sequence's KV up to this edge.
  int32_t parting = 0;
  // This is the last edge before the prompt's last token.
  int32_t prompt_end = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_CACHE_SNAPSHOT_POLICY_H_
