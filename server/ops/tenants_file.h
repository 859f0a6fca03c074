#ifndef LORAPLEX_SERVER_OPS_TENANTS_FILE_H_
#define LORAPLEX_SERVER_OPS_TENANTS_FILE_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/sha256.h"
#include "server/ops/tenants.h"

namespace loraplex {

// A TenantEntry is one tenant of the file, still without its bucket, and the digests of its keys.
struct TenantEntry {
  Tenant tenant;
  std::vector<Sha256Digest> keys;
};

// Reads the text of --tenants_file, whose format docs/tenants.md gives. No digest comes twice in
// the result. An error is INVALID_ARGUMENT and names the tenant and the field. It never quotes a
// value of `key_sha256`, which may be a key that was put there by mistake.
absl::StatusOr<std::vector<TenantEntry>> ParseTenants(std::string_view text);

// Returns the name of the tenant that a single API key or admin key is. The name is the same in
// every process, does not reveal the key, and is one that no tenant of the file may have.
std::string NameOfKey(std::string_view key);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_TENANTS_FILE_H_
