#include "engine/admission_queue.h"

namespace loraplex {

void AdmissionQueue::Add(const Place& place) {
  const auto [lane, is_new] = by_name_.try_emplace(place.lane);
  if (is_new) lane->second = lanes_.insert(lanes_.end(), {.name = place.lane});
  lane->second->waiting.emplace(place.arrival, place.id);
}

void AdmissionQueue::Remove(const Place& place) {
  const auto lane = by_name_.at(place.lane);
  lane->waiting.erase({place.arrival, place.id});
  if (!lane->waiting.empty()) return;
  lanes_.erase(lane);
  by_name_.erase(place.lane);
}

std::optional<SequenceId> AdmissionQueue::Next(
    absl::FunctionRef<Standing(SequenceId)> standing_of) const {
  bool draining = false;
  for (const Lane& lane : lanes_) {
    // The base model takes no room from the lane that waits.
    if (draining && !lane.name.empty()) continue;
    const SequenceId oldest = lane.waiting.begin()->second;
    const Standing standing = standing_of(oldest);
    if (standing == Standing::kReady) return oldest;
    draining = standing == Standing::kNoRoom && lane.passed >= kPatience;
  }
  return std::nullopt;
}

void AdmissionQueue::Admit(const Place& place) {
  const auto lane = by_name_.at(place.lane);
  for (auto earlier = lanes_.begin(); earlier != lane; ++earlier) ++earlier->passed;
  lane->passed = 0;
  lanes_.splice(lanes_.end(), lanes_, lane);
  Remove(place);
}

bool AdmissionQueue::IsAmongFirst(const Place& place, int count) const {
  for (const auto& [arrival, id] : by_name_.at(place.lane)->waiting) {
    if (count-- == 0) break;
    if (id == place.id) return true;
  }
  return false;
}

}  // namespace loraplex
