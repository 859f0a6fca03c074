#ifndef LORAPLEX_ENGINE_ADAPTERS_DEVICE_TIER_H_
#define LORAPLEX_ENGINE_ADAPTERS_DEVICE_TIER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/adapters/adapter_mix.h"

namespace loraplex {

// AdapterMoves holds the arguments of one call of Executor::MoveAdapters().
struct AdapterMoves {
  std::vector<AdapterHandle> off;
  std::vector<AdapterHandle> on;
  // This callback is thread-safe, and may outlive the tier.
  std::function<void()> arrived;
};

// A DeviceTier decides which adapters are on a device that has memory of its own: those of the
// running sequences, and the most recently used others that fit. Not thread-safe.
class DeviceTier {
 public:
  // With a budget of 0 there is no such tier, and everything fits.
  explicit DeviceTier(int64_t budget) : budget_(budget) {}

  // Returns whether the mix fits beside the adapters that are held.
  bool Fits(const AdapterMix& mix) const;

  // Keeps the mix on the device until a matching Release(), and starts the copies that are missing.
  // It requires Fits().
  void Hold(const AdapterMix& mix);
  void Release(const AdapterMix& mix);

  // Returns true unless a step with the mix would wait for a copy that no earlier step waits for.
  bool HasArrived(const AdapterMix& mix) const;
  // Says that a step will wait for the copies of a mix that is held.
  void Await(const AdapterMix& mix);

  // Returns the moves that Hold() has decided since the last call, in order.
  std::vector<AdapterMoves> TakeMoves() { return std::exchange(moves_, {}); }

  int64_t held_bytes() const { return held_bytes_; }

 private:
  struct Copy {
    // The pointer is weak, so that the device keeps no adapter in host memory.
    std::weak_ptr<const AdapterVersion> version;
    int64_t bytes = 0;
    // The copies of one move share this flag.
    std::shared_ptr<const std::atomic<bool>> arrived;
    bool awaited = false;
    int32_t holders = 0;
    int64_t last_use = 0;
  };

  AdapterHandle EvictLeastRecentlyUsed();

  int64_t budget_;
  absl::flat_hash_map<AdapterHandle, Copy> copies_;
  int64_t placed_bytes_ = 0;
  int64_t held_bytes_ = 0;
  int64_t clock_ = 0;
  std::vector<AdapterMoves> moves_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_ADAPTERS_DEVICE_TIER_H_
