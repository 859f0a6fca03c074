#include "server/ops/queue_limit.h"

#include "absl/strings/str_cat.h"
#include "server/ops/retry_time.h"

namespace loraplex {
namespace {

absl::Status Full(std::string_view queue, std::string_view holder, int64_t held, int32_t limit,
                  std::string_view limit_name, int32_t count) {
  const std::string message = absl::StrCat(queue, " is full: ", holder, " holds ", held, " of ",
                                           limit, " ", limit_name, ", and this call has ", count);
  return count > limit ? absl::ResourceExhaustedError(message) : RetryLater(message);
}

}  // namespace

void QueueLimit::GiveBack::operator()(QueueLimit* queue) const {
  const std::lock_guard lock(queue->mutex_);
  queue->ledger_.Add(*tenant, -1);
  auto& lanes = queue->lanes_[tenant->name];
  if (--lanes[lane] == 0) lanes.erase(lane);
  if (lanes.empty()) queue->lanes_.erase(tenant->name);
}

int32_t QueueLimit::taken() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int32_t>(ledger_.total());
}

absl::StatusOr<std::vector<QueueLimit::Place>> QueueLimit::Take(
    const std::shared_ptr<const Tenant>& tenant, int32_t count, std::optional<int32_t> own_limit,
    size_t lane) {
  {
    const std::lock_guard lock(mutex_);
    const int64_t held = ledger_.HeldBy(*tenant);
    if (own_limit && held + count > *own_limit) {
      return Full("the tenant's queue", "it", held, *own_limit, "prompts (max_queued_prompts)",
                  count);
    }
    if (ledger_.total() + count > places_ && !IsWithinShare(*tenant, lane, count)) {
      return Full("the queue", tenant->sees_server ? "it" : "this tenant",
                  tenant->sees_server ? ledger_.total() : held, places_, limit_name_, count);
    }
    ledger_.Add(*tenant, count);
    lanes_[tenant->name][lane] += count;
  }
  std::vector<Place> places;
  places.reserve(count);
  for (int32_t i = 0; i < count; ++i) places.emplace_back(this, GiveBack{tenant, lane});
  return places;
}

bool QueueLimit::IsWithinShare(const Tenant& tenant, size_t lane, int32_t count) const {
  const int64_t share = ledger_.ShareOf(tenant, places_);
  if (ledger_.HeldBy(tenant) + count <= share) return true;
  const auto found = lanes_.find(tenant.name);
  if (found == lanes_.end()) return false;
  const auto& lanes = found->second;
  const bool is_new = !lanes.contains(lane);
  const int64_t wanted = count + (is_new ? 0 : lanes.at(lane));
  // A lane must leave as much as it holds, so that there is room for the next.
  const int64_t left = 2 * int64_t{places_} - ledger_.total() - count;
  return wanted <= share / (static_cast<int64_t>(lanes.size()) + is_new) && wanted <= left;
}

}  // namespace loraplex
