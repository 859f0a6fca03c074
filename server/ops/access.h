#ifndef LORAPLEX_SERVER_OPS_ACCESS_H_
#define LORAPLEX_SERVER_OPS_ACCESS_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "common/sha256.h"
#include "server/ops/watched.h"

namespace loraplex {

// What a front knows of whoever makes a call. The texts are headers, and empty if absent.
struct Caller {
  std::string_view authorization;
  std::string_view request_id;
  // Whether the listener that it reached is on a loopback address.
  bool on_loopback = false;
};

// Who may do what. With API keys, every call needs one of them or an admin key. A change of
// adapters needs an admin key, except on a loopback listener of a server that has no keys at all.
// Thread-safe.
class Access {
 public:
  // Either path may be empty. Refresh() must succeed once before the checks are used.
  Access(const std::filesystem::path& api_keys, const std::filesystem::path& admin_keys);

  // As Watched::Refresh().
  absl::StatusOr<bool> Refresh();

  // UNAUTHENTICATED for a missing or unknown key, and PERMISSION_DENIED for any other refusal.
  absl::Status CheckUse(const Caller& caller) const;
  absl::Status CheckChange(const Caller& caller) const;

  // Returns a text that is the same for all callers of one key, and tells nothing about the key.
  // It is empty for those whom the server lets in without one.
  std::string IdentityOf(const Caller& caller) const;

 private:
  // Digests, so that the time of a look-up says nothing about a key.
  using Keys = const absl::flat_hash_set<Sha256Digest>;

  static Watched<Keys> Watch(std::string_view flag, const std::filesystem::path& path);

  // Each holds null if it has no file.
  Watched<Keys> api_keys_;
  Watched<Keys> admin_keys_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_ACCESS_H_
