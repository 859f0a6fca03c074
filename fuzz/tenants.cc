// The input is a tenants file. Each pattern of a file that is accepted is also tried on the others,
// and compared with a plain matcher.

#include "server/ops/tenants.h"

#include <set>
#include <string>
#include <vector>

#include "fuzz/target.h"
#include "server/ops/tenants_file.h"

namespace loraplex {
namespace {

bool MatchesPlainly(std::string_view pattern, std::string_view id) {
  // Whether the pattern so far matches each prefix of the id.
  std::vector<bool> matches(id.size() + 1);
  matches[0] = true;
  for (const char letter : pattern) {
    std::vector<bool> next(matches.size());
    next[0] = letter == '*' && matches[0];
    for (size_t i = 1; i <= id.size(); ++i) {
      next[i] = letter == '*' ? matches[i] || next[i - 1] : matches[i - 1] && id[i - 1] == letter;
    }
    matches.swap(next);
  }
  return matches.back();
}

}  // namespace

void Fuzz(std::string_view input) {
  const absl::StatusOr<std::vector<TenantEntry>> entries = ParseTenants(input);
  if (!Accepted(entries.status())) return;
  std::set<Sha256Digest> digests;
  for (const auto& [tenant, keys] : *entries) {
    for (const Sha256Digest& key : keys) Require(digests.insert(key).second);
    Require(!tenant.name.empty() && !tenant.sees_server && !tenant.is_admin && tenant.weight > 0);
    Require(tenant.max_queued_prompts.value_or(1) > 0 && tenant.tokens_per_minute.value_or(1) > 0);
    Require(tenant.upload_bytes.value_or(0) >= 0);
    for (const std::string& pattern : tenant.adapters) {
      for (const std::string& id : tenant.adapters) {
        Require(MatchesPattern(pattern, id) == MatchesPlainly(pattern, id));
      }
    }
  }
}

}  // namespace loraplex
