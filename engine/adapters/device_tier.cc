#include "engine/adapters/device_tier.h"

#include <algorithm>
#include <tuple>

namespace loraplex {

bool DeviceTier::Fits(const AdapterMix& mix) const {
  if (budget_ == 0) return true;
  int64_t bytes = held_bytes_;
  for (const auto& [version, weight] : mix) {
    const auto copy = copies_.find(version->handle);
    if (copy == copies_.end() || copy->second.holders == 0) bytes += version->info.bytes;
  }
  return bytes <= budget_;
}

void DeviceTier::Hold(const AdapterMix& mix) {
  if (budget_ == 0) return;
  AdapterMoves moves;
  std::shared_ptr<std::atomic<bool>> arrived;
  for (const auto& [version, weight] : mix) {
    const auto [copy, is_new] = copies_.try_emplace(version->handle, version, version->info.bytes);
    if (copy->second.holders++ == 0) held_bytes_ += version->info.bytes;
    if (!is_new) continue;
    placed_bytes_ += version->info.bytes;
    if (!arrived) arrived = std::make_shared<std::atomic<bool>>(false);
    copy->second.arrived = arrived;
    moves.on.push_back(version->handle);
    version->on_device = true;
  }
  if (!arrived) return;
  while (placed_bytes_ > budget_) moves.off.push_back(EvictLeastRecentlyUsed());
  moves.arrived = [arrived] { *arrived = true; };
  moves_.push_back(std::move(moves));
}

void DeviceTier::Release(const AdapterMix& mix) {
  if (budget_ == 0) return;
  for (const auto& [version, weight] : mix) {
    Copy& copy = copies_.at(version->handle);
    if (--copy.holders == 0) held_bytes_ -= copy.bytes;
    copy.last_use = ++clock_;
  }
}

bool DeviceTier::HasArrived(const AdapterMix& mix) const {
  return budget_ == 0 || std::ranges::all_of(mix, [this](const WeightedAdapter& part) {
           const auto copy = copies_.find(part.version->handle);
           return copy != copies_.end() && (copy->second.awaited || *copy->second.arrived);
         });
}

void DeviceTier::Await(const AdapterMix& mix) {
  if (budget_ == 0) return;
  for (const auto& [version, weight] : mix) copies_.at(version->handle).awaited = true;
}

AdapterHandle DeviceTier::EvictLeastRecentlyUsed() {
  const auto victim = std::ranges::min_element(copies_, {}, [](const auto& entry) {
    const Copy& copy = entry.second;
    return std::tuple(copy.holders > 0, !copy.version.expired(), copy.last_use);
  });
  if (const AdapterRef version = victim->second.version.lock()) version->on_device = false;
  placed_bytes_ -= victim->second.bytes;
  return copies_.extract(victim).key();
}

}  // namespace loraplex
