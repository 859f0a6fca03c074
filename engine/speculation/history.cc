#include "engine/speculation/history.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/adapters/adapter_mix.h"

namespace loraplex {
namespace {

uint16_t CheckOf(uint64_t context) { return static_cast<uint16_t>(context >> 48); }

}  // namespace

const History::Entry* History::Find(uint64_t context) const {
  const Entry& entry = entries_[context % entries_.size()];
  return entry.token >= 0 && entry.check == CheckOf(context) ? &entry : nullptr;
}

void History::Learn(uint64_t context, int32_t token) {
  Entry& entry = entries_[context % entries_.size()];
  if (entry.token == token && entry.check == CheckOf(context)) {
    if (entry.confidence < Odds::kMostConfidence) ++entry.confidence;
  } else if (entry.confidence > 0) {
    --entry.confidence;
  } else {
    entry = {token, CheckOf(context)};
  }
}

std::shared_ptr<History> Histories::Of(const std::string& tenant, const SequenceRequest& request) {
  if (capacity_ <= 0) return nullptr;
  const Sha256Digest key =
      Sha256(absl::StrCat(MixDigest(request.adapters), "\n", request.cache_salt));
  auto& [by_use, by_key] = tenants_[tenant];
  if (const auto found = by_key.find(key); found != by_key.end()) {
    by_use.splice(by_use.end(), by_use, found->second);
    return found->second->history;
  }
  auto history = std::make_shared<History>();
  by_key[key] = by_use.insert(by_use.end(), Kept{key, history});
  if (++size_ > capacity_) EvictOne();
  return history;
}

void Histories::EvictOne() {
  const auto largest = std::max_element(
      tenants_.begin(), tenants_.end(),
      [](const auto& a, const auto& b) { return a.second.by_use.size() < b.second.by_use.size(); });
  auto& [by_use, by_key] = largest->second;
  by_key.erase(by_use.front().key);
  by_use.pop_front();
  if (by_use.empty()) tenants_.erase(largest);
  --size_;
}

}  // namespace loraplex
