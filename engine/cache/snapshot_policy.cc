#include "engine/cache/snapshot_policy.h"

#include <bit>

namespace loraplex {
namespace {

// Writing a snapshot takes about as long as computing a few rows, and most are never hit. So one
// must spare a hit this many blocks, and a speculative one more.
constexpr int32_t kLeastGain = 2;
constexpr int32_t kLeastSpeculativeGain = 4;

}  // namespace

SnapshotPolicy::Worth SnapshotPolicy::WorthOf(int32_t edge, int32_t latest) const {
  const int32_t gain = edge - hit;
  // Two prompts have come this far, so even one more block pays.
  if (edge == parting && gain > 0 && edge >= kLeastGain) return Worth::kLikely;
  if (gain < kLeastGain) return Worth::kNothing;
  if (edge == prompt_end) return Worth::kLikely;
  if (edge > prompt_end) return edge >= latest ? Worth::kRolling : Worth::kNothing;
  const bool is_rung = std::has_single_bit(static_cast<uint32_t>(prompt_end - edge));
  return is_rung && gain >= kLeastSpeculativeGain ? Worth::kSpeculative : Worth::kNothing;
}

}  // namespace loraplex
