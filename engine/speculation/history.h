#ifndef LORAPLEX_ENGINE_SPECULATION_HISTORY_H_
#define LORAPLEX_ENGINE_SPECULATION_HISTORY_H_

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "common/sha256.h"
#include "engine/speculation/odds.h"
#include "engine/submission.h"

namespace loraplex {

// A History remembers which token one adapter tends to write after a context, which it knows by
// its hash. It has a fixed size, so rare contexts give way to frequent ones.
class History {
 public:
  struct Entry {
    int32_t token = -1;
    // This is the part of the context's hash that does not choose the entry's place.
    uint16_t check = 0;
    // This rises to Odds::kMostConfidence while the token keeps coming, and falls when it does not.
    uint8_t confidence = 0;
  };

  // Returns null if the context is not known.
  const Entry* Find(uint64_t context) const;

  void Learn(uint64_t context, int32_t token);

  // The latest answer ended with these odds, and the next starts from them.
  Odds odds;

 private:
  std::array<Entry, 8192> entries_;
};

// Histories keeps a History for each tenant, cache salt and content of adapters, so that no answer
// is drafted from one that its caller could not have hit in the prefix cache. When they fill their
// budget, the tenant that has the most loses the one that it used least recently. Not thread-safe.
class Histories {
 public:
  explicit Histories(int64_t bytes) : capacity_(bytes / int64_t{sizeof(History)}) {}

  // Returns the request's history, which may be new. It is null if the budget holds none. One that
  // is evicted lasts for as long as a sequence uses it.
  std::shared_ptr<History> Of(const std::string& tenant, const SequenceRequest& request);

 private:
  struct Kept {
    Sha256Digest key;
    std::shared_ptr<History> history;
  };

  struct OfTenant {
    // The least recently used comes first.
    std::list<Kept> by_use;
    absl::flat_hash_map<Sha256Digest, std::list<Kept>::iterator> by_key;
  };

  void EvictOne();

  const int64_t capacity_;
  int64_t size_ = 0;
  absl::node_hash_map<std::string, OfTenant> tenants_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_HISTORY_H_
