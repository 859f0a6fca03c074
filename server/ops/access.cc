#include "server/ops/access.h"

#include <memory>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/key_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

std::string_view KeyOf(const Caller& caller) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(caller.authorization, kScheme)) return "";
  return absl::StripAsciiWhitespace(caller.authorization.substr(kScheme.size()));
}

bool Holds(const std::shared_ptr<const absl::flat_hash_set<Sha256Digest>>& keys,
           const Caller& caller) {
  return keys && keys->contains(Sha256(KeyOf(caller)));
}

absl::Status Unknown(const Caller& caller) {
  return absl::UnauthenticatedError(
      KeyOf(caller).empty() ? "a key is required, in the header \"authorization: Bearer KEY\""
                            : "the key is not valid");
}

}  // namespace

Access::Access(const std::filesystem::path& api_keys, const std::filesystem::path& admin_keys,
               std::span<const std::string> fixed_api_keys)
    : api_keys_(Watch("--api_keys_file", api_keys, fixed_api_keys)),
      admin_keys_(Watch("--admin_keys_file", admin_keys)) {}

Watched<Access::Keys> Access::Watch(std::string_view flag, const std::filesystem::path& path,
                                    std::span<const std::string> fixed) {
  absl::flat_hash_set<Sha256Digest> fixed_digests;
  for (const std::string& key : fixed) fixed_digests.insert(Sha256(key));
  // A file with no key is a mistake at start, and later on revokes them all.
  auto read = [flag, path, fixed_digests,
               started = false]() mutable -> absl::StatusOr<std::shared_ptr<Keys>> {
    if (path.empty())
      return fixed_digests.empty() ? nullptr : std::make_shared<Keys>(fixed_digests);
    const absl::StatusOr<std::vector<std::string>> keys =
        ReadKeyFile(path, /*may_be_empty=*/std::exchange(started, true));
    RETURN_IF_ERROR(WithContext(keys.status(), flag));
    absl::flat_hash_set<Sha256Digest> digests = fixed_digests;
    for (const std::string& key : *keys) digests.insert(Sha256(key));
    return std::make_shared<Keys>(std::move(digests));
  };
  return {{path}, read};
}

absl::StatusOr<bool> Access::Refresh() {
  const absl::StatusOr<bool> api = api_keys_.Refresh();
  const absl::StatusOr<bool> admin = admin_keys_.Refresh();
  // Neither error will be returned again.
  if (!api.ok() && !admin.ok()) {
    return Invalid(api.status().message(), "; ", admin.status().message());
  }
  RETURN_IF_ERROR(api.status());
  RETURN_IF_ERROR(admin.status());
  return *api || *admin;
}

absl::Status Access::CheckUse(const Caller& caller) const {
  const std::shared_ptr<Keys> api = api_keys_.get();
  if (!api || Holds(api, caller) || Holds(admin_keys_.get(), caller)) return absl::OkStatus();
  return Unknown(caller);
}

std::string Access::IdentityOf(const Caller& caller) const {
  return api_keys_.get() || Holds(admin_keys_.get(), caller) ? HexSha256(KeyOf(caller)) : "";
}

absl::Status Access::CheckChange(const Caller& caller) const {
  const std::shared_ptr<Keys> api = api_keys_.get();
  const std::shared_ptr<Keys> admin = admin_keys_.get();
  if (Holds(admin, caller) || (!api && !admin && caller.on_loopback)) return absl::OkStatus();
  if ((api || admin) && !Holds(api, caller)) return Unknown(caller);
  if (admin) return absl::PermissionDeniedError("changing adapters needs an admin key");
  return absl::PermissionDeniedError(absl::StrCat(
      "changing adapters is off: ", api ? "the server has API keys" : "the address is not loopback",
      ", and it was started without --admin_keys_file"));
}

}  // namespace loraplex
