#ifndef LORAPLEX_SERVER_OPS_ACCESS_H_
#define LORAPLEX_SERVER_OPS_ACCESS_H_

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/sha256.h"
#include "server/ops/tenants.h"
#include "server/ops/watched.h"

namespace loraplex {

// What a front knows of the client that makes a call. The strings are the values of headers,
// and are empty if the header is absent.
struct Caller {
  std::string_view authorization;
  std::string_view request_id;
  // Whether the call came to a listener on a loopback address.
  bool on_loopback = false;
  std::string_view traceparent;
  std::string_view tracestate;
  // This is the header x-speculate.
  std::string_view speculate;
};

// Decides from a caller's key which tenant the caller is, and what it may do. If the server has API
// keys or tenants, every call needs a key. Changing adapters needs an admin key, except on a
// loopback listener of a server that has no keys at all. A key that is in several files counts as
// an admin key first, and then as its tenant's. Thread-safe.
class Access {
 public:
  // kUse is to generate and to read. Whoever has kChange has kUpload too, as does a tenant with
  // upload patterns.
  enum class Right { kUse, kUpload, kChange };

  struct Verdict {
    // This is null only if `refusal` is UNAUTHENTICATED, which is for a missing or unknown key.
    std::shared_ptr<const Tenant> tenant;
    // Any other refusal is PERMISSION_DENIED.
    absl::Status refusal;
  };

  // Any path may be empty. `fixed_api_keys` count beside those of the file. Refresh() must succeed
  // once before the other methods are used.
  Access(const std::filesystem::path& api_keys, const std::filesystem::path& admin_keys,
         std::span<const std::string> fixed_api_keys = {},
         const std::filesystem::path& tenants = {});

  // Reads the files again if they have changed, and returns whether there are new keys. Errors are
  // handled as in Watched::Refresh().
  absl::StatusOr<bool> Refresh();

  Verdict Admit(const Caller& caller, Right right) const;

  bool has_tenants_file() const { return tenant_keys_.get() != nullptr; }

 private:
  // Keys are kept as digests, so that the time that a look-up takes reveals nothing about a key.
  using Keys = absl::flat_hash_map<Sha256Digest, std::shared_ptr<const Tenant>>;

  static Watched<const Keys> WatchKeys(const std::filesystem::path& path, bool is_admin,
                                       std::span<const std::string> fixed);
  static Watched<const Keys> WatchTenants(const std::filesystem::path& path);

  // All callers whom the server lets in without a key are this one tenant.
  const std::shared_ptr<const Tenant> anonymous_;
  // Each of these holds null if neither a file nor a key was given for it.
  Watched<const Keys> api_keys_;
  Watched<const Keys> admin_keys_;
  Watched<const Keys> tenant_keys_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_ACCESS_H_
