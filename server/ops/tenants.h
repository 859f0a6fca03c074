#ifndef LORAPLEX_SERVER_OPS_TENANTS_H_
#define LORAPLEX_SERVER_OPS_TENANTS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace loraplex {

class TokenBucket;

// A Tenant is whoever a call is made for: an entry of --tenants_file, a single API key or admin
// key, or everybody on a server that asks for no key. It never changes. A reload makes new objects,
// and an open call keeps the one that it was admitted with, so the name is what identifies a
// tenant.
struct Tenant {
  // These return whether a pattern matches the whole of `id`. They compare bytes, so the caller
  // must also check the id with CheckAdapterId(), which allows only one spelling of a path.
  bool MayUse(std::string_view id) const;
  bool MayUpload(std::string_view id) const;

  // The name is UTF-8 without control characters, and never starts with a slash. It may hold any
  // other character, spaces, quotes and later slashes included.
  std::string name;
  // Tenants that want more than there is share it in proportion to their weights.
  double weight = 1;
  // Patterns of adapter ids, in which `*` matches any text.
  std::vector<std::string> adapters;
  std::vector<std::string> upload;
  // A limit that is unset does not apply.
  std::optional<int32_t> max_queued_prompts;
  std::optional<int64_t> tokens_per_minute;
  std::optional<int64_t> upload_bytes;
  // Whether the tenant may learn what concerns the whole server, such as its paths and its totals.
  // No tenant of --tenants_file may.
  bool sees_server = false;
  // Whether the tenant is a key of --admin_keys_file.
  bool is_admin = false;
  // This enforces `tokens_per_minute`, and is null without that limit. It outlasts a reload.
  std::shared_ptr<TokenBucket> tokens;
};

// Returns whether `pattern`, in which each `*` stands for any text, matches the whole of `id`.
bool MatchesPattern(std::string_view pattern, std::string_view id);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_TENANTS_H_
