#ifndef LORAPLEX_SERVER_OPS_DEFAULT_SCHEMAS_H_
#define LORAPLEX_SERVER_OPS_DEFAULT_SCHEMAS_H_

#include <mutex>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace loraplex {

// DefaultSchemas has, for each adapter id whose manifest entry gives one, the JSON Schema of the
// prompts that have no constraint of their own. Thread-safe.
class DefaultSchemas {
 public:
  // An empty `schema` takes the id's default away.
  void Set(const std::string& id, const std::string& schema) {
    const std::lock_guard lock(mutex_);
    if (schema.empty()) {
      schemas_.erase(id);
    } else {
      schemas_[id] = schema;
    }
  }

  std::optional<std::string> Find(const std::string& id) const {
    const std::lock_guard lock(mutex_);
    const auto found = schemas_.find(id);
    return found == schemas_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  mutable std::mutex mutex_;
  absl::flat_hash_map<std::string, std::string> schemas_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_DEFAULT_SCHEMAS_H_
