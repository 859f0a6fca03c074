#ifndef LORAPLEX_SERVER_OPS_QUEUE_LIMIT_H_
#define LORAPLEX_SERVER_OPS_QUEUE_LIMIT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/ops/share_ledger.h"
#include "server/ops/tenants.h"

namespace loraplex {

// A number of places, which limits how much work may be open at once. The model's limit counts
// prompts, from their arrival to their last token. A prompt takes its place before it is tokenized
// and before its adapters are loaded, so that work is bounded too, and an overloaded server refuses
// at once.
//
// Any tenant may take every free place. Work that was accepted is never thrown out, so a tenant
// that stays within its share is let in even if no place is free. The queue is then overfull, and
// those above their shares get nothing until it no longer is.
//
// A tenant's lanes divide its share equally, and a lane within its part is let in likewise. Clients
// can make up any number of lanes, so that way in ends short of twice the limit. Thread-safe.
class QueueLimit {
  struct GiveBack {
    void operator()(QueueLimit* queue) const;
    std::shared_ptr<const Tenant> tenant;
    size_t lane;
  };

 public:
  // One place, which is given back when this pointer is reset or destroyed. The limit must outlive
  // it.
  using Place = std::unique_ptr<QueueLimit, GiveBack>;

  // `limit_name` tells the reader of an error what occupies the places. It must outlive the limit.
  QueueLimit(int32_t places, std::string_view limit_name)
      : places_(places), limit_name_(limit_name) {}

  int32_t taken() const;

  // Takes `count` places for `tenant`, or takes none and returns RESOURCE_EXHAUSTED, with a time to
  // retry unless they never could fit. A queue of prompts passes the tenant's max_queued_prompts as
  // `own_limit`.
  absl::StatusOr<std::vector<Place>> Take(const std::shared_ptr<const Tenant>& tenant,
                                          int32_t count,
                                          std::optional<int32_t> own_limit = std::nullopt,
                                          size_t lane = 0);

 private:
  // This requires `mutex_`.
  bool IsWithinShare(const Tenant& tenant, size_t lane, int32_t count) const;

  const int32_t places_;
  const std::string_view limit_name_;
  mutable std::mutex mutex_;
  ShareLedger ledger_;
  // These are the places of each lane that holds any, by the name of its tenant.
  absl::flat_hash_map<std::string, absl::flat_hash_map<size_t, int32_t>> lanes_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_QUEUE_LIMIT_H_
