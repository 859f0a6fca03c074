#ifndef LORAPLEX_SERVER_OPS_ACCESS_H_
#define LORAPLEX_SERVER_OPS_ACCESS_H_

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "common/sha256.h"
#include "server/ops/watched.h"

namespace loraplex {

// What a front knows of the client that makes a call. The two strings are the values of headers,
// and are empty if the header is absent.
struct Caller {
  std::string_view authorization;
  std::string_view request_id;
  // Whether the call came to a listener on a loopback address.
  bool on_loopback = false;
};

// Decides from a caller's key what the caller may do. If the server has API keys, every call needs
// one of them or an admin key. Changing adapters needs an admin key, except on a loopback listener
// of a server that has no keys at all. Thread-safe.
class Access {
 public:
  // Either path may be empty. `fixed_api_keys` count beside those of the file. Refresh() must
  // succeed once before the checks are used.
  Access(const std::filesystem::path& api_keys, const std::filesystem::path& admin_keys,
         std::span<const std::string> fixed_api_keys = {});

  // Reads the key files again if they have changed, and returns whether there are new keys. Errors
  // are handled as in Watched::Refresh().
  absl::StatusOr<bool> Refresh();

  // CheckUse() says whether the caller may generate and read, and CheckChange() whether it may
  // change adapters. The error is UNAUTHENTICATED for a missing or unknown key, and
  // PERMISSION_DENIED for any other refusal.
  absl::Status CheckUse(const Caller& caller) const;
  absl::Status CheckChange(const Caller& caller) const;

  // Returns a string that is the same for all callers with the same key, and reveals nothing of the
  // key. It is empty for callers whom the server lets in without a key.
  std::string IdentityOf(const Caller& caller) const;

 private:
  // Keys are kept as digests, so that the time that a look-up takes reveals nothing about a key.
  using Keys = const absl::flat_hash_set<Sha256Digest>;

  static Watched<Keys> Watch(std::string_view flag, const std::filesystem::path& path,
                             std::span<const std::string> fixed = {});

  // Each of these holds null if neither a file nor a key was given for it.
  Watched<Keys> api_keys_;
  Watched<Keys> admin_keys_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_OPS_ACCESS_H_
