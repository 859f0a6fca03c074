#ifndef LORAPLEX_ENGINE_DEVICE_TIER_H_
#define LORAPLEX_ENGINE_DEVICE_TIER_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/adapter_mix.h"

namespace loraplex {

// The arguments of Executor::MoveAdapters().
struct AdapterMoves {
  std::vector<AdapterHandle> off;
  std::vector<AdapterHandle> on;
};

// Decides which adapters are on a device that has memory of its own: those of the running
// sequences, and the most recently used others that fit. Not thread-safe.
class DeviceTier {
 public:
  // With a budget of 0 there is no such tier, and everything fits.
  explicit DeviceTier(int64_t budget) : budget_(budget) {}

  bool Fits(const AdapterMix& mix) const;

  // Requires Fits().
  void Hold(const AdapterMix& mix);
  void Release(const AdapterMix& mix);

  // What Hold() has decided since the last call.
  AdapterMoves TakeMoves() { return std::exchange(moves_, {}); }

  int64_t held_bytes() const { return held_bytes_; }

 private:
  struct Copy {
    // Weak, so that the device keeps no adapter in host memory.
    std::weak_ptr<const AdapterVersion> version;
    int64_t bytes = 0;
    int32_t holders = 0;
    int64_t last_use = 0;
  };

  void EvictLeastRecentlyUsed();

  int64_t budget_;
  absl::flat_hash_map<AdapterHandle, Copy> copies_;
  int64_t placed_bytes_ = 0;
  int64_t held_bytes_ = 0;
  int64_t clock_ = 0;
  AdapterMoves moves_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_DEVICE_TIER_H_
