#include "server/ops/access.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/key_file.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "server/ops/tenants_file.h"
#include "server/ops/token_bucket.h"

namespace loraplex {
namespace {

constexpr int64_t kMaxTenantsFileBytes = 16 << 20;

std::string_view KeyOf(const Caller& caller) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(caller.authorization, kScheme)) return "";
  return absl::StripAsciiWhitespace(caller.authorization.substr(kScheme.size()));
}

absl::Status Unknown(const Caller& caller) {
  return absl::UnauthenticatedError(
      KeyOf(caller).empty() ? "a key is required, in the header \"authorization: Bearer KEY\""
                            : "the key is not valid");
}

std::shared_ptr<const Tenant> TenantOfKey(std::string_view key, bool is_admin) {
  Tenant tenant{
      .name = NameOfKey(key), .adapters = {"*"}, .sees_server = true, .is_admin = is_admin};
  if (is_admin) tenant.upload = {"*"};
  return std::make_shared<const Tenant>(std::move(tenant));
}

absl::StatusOr<std::vector<TenantEntry>> ReadTenants(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, kMaxTenantsFileBytes));
  return ParseTenants(text);
}

}  // namespace

Access::Access(const std::filesystem::path& api_keys, const std::filesystem::path& admin_keys,
               std::span<const std::string> fixed_api_keys, const std::filesystem::path& tenants)
    : anonymous_(std::make_shared<const Tenant>(
          Tenant{.name = "anonymous", .adapters = {"*"}, .upload = {"*"}, .sees_server = true})),
      api_keys_(WatchKeys(api_keys, /*is_admin=*/false, fixed_api_keys)),
      admin_keys_(WatchKeys(admin_keys, /*is_admin=*/true, {})),
      tenant_keys_(WatchTenants(tenants)) {}

Watched<const Access::Keys> Access::WatchKeys(const std::filesystem::path& path, bool is_admin,
                                              std::span<const std::string> fixed) {
  Keys fixed_keys;
  for (const std::string& key : fixed) fixed_keys[Sha256(key)] = TenantOfKey(key, is_admin);
  // A file with no key is a mistake at start, and later on revokes them all.
  auto read = [path, is_admin, fixed_keys,
               started = false]() mutable -> absl::StatusOr<std::shared_ptr<const Keys>> {
    if (path.empty()) {
      return fixed_keys.empty() ? nullptr : std::make_shared<const Keys>(fixed_keys);
    }
    const absl::StatusOr<std::vector<std::string>> lines =
        ReadKeyFile(path, /*may_be_empty=*/std::exchange(started, true));
    RETURN_IF_ERROR(
        WithContext(lines.status(), is_admin ? "--admin_keys_file" : "--api_keys_file"));
    Keys keys = fixed_keys;
    for (const std::string& key : *lines) keys[Sha256(key)] = TenantOfKey(key, is_admin);
    return std::make_shared<const Keys>(std::move(keys));
  };
  return {{path}, read};
}

Watched<const Access::Keys> Access::WatchTenants(const std::filesystem::path& path) {
  // A bucket is never dropped, so that a tenant that is taken out and put back still has its debt.
  using Buckets = absl::flat_hash_map<std::string, std::shared_ptr<TokenBucket>>;
  auto read = [path, buckets = Buckets()]() mutable -> absl::StatusOr<std::shared_ptr<const Keys>> {
    if (path.empty()) return std::shared_ptr<const Keys>();
    absl::StatusOr<std::vector<TenantEntry>> entries = ReadTenants(path);
    RETURN_IF_ERROR(WithContext(entries.status(), "--tenants_file"));
    Keys keys;
    for (TenantEntry& entry : *entries) {
      if (const std::optional<int64_t> rate = entry.tenant.tokens_per_minute) {
        std::shared_ptr<TokenBucket>& bucket = buckets[entry.tenant.name];
        if (!bucket) bucket = std::make_shared<TokenBucket>(*rate);
        bucket->SetRate(*rate);
        entry.tenant.tokens = bucket;
      }
      const auto tenant = std::make_shared<const Tenant>(std::move(entry.tenant));
      for (const Sha256Digest& digest : entry.keys) keys[digest] = tenant;
    }
    return std::make_shared<const Keys>(std::move(keys));
  };
  return {{path}, read};
}

absl::StatusOr<bool> Access::Refresh() {
  // No error will be returned again, so each must be in this one.
  std::vector<std::string> errors;
  bool is_new = false;
  for (Watched<const Keys>* keys : {&api_keys_, &admin_keys_, &tenant_keys_}) {
    const absl::StatusOr<bool> refreshed = keys->Refresh();
    if (!refreshed.ok()) errors.emplace_back(refreshed.status().message());
    is_new = is_new || refreshed.value_or(false);
  }
  if (!errors.empty()) return Invalid(absl::StrJoin(errors, "; "));
  return is_new;
}

Access::Verdict Access::Admit(const Caller& caller, Right right) const {
  const std::shared_ptr<const Keys> admin = admin_keys_.get();
  const std::shared_ptr<const Keys> tenants = tenant_keys_.get();
  const std::shared_ptr<const Keys> api = api_keys_.get();
  const Sha256Digest digest = Sha256(KeyOf(caller));
  std::shared_ptr<const Tenant> tenant;
  for (const Keys* keys : {admin.get(), tenants.get(), api.get()}) {
    if (!tenant && keys != nullptr && keys->contains(digest)) tenant = keys->at(digest);
  }
  if (!tenant) {
    if (api || tenants || (admin && right != Right::kUse)) return {nullptr, Unknown(caller)};
    if (right == Right::kUse || caller.on_loopback) return {anonymous_};
  } else if (right == Right::kUse || tenant->is_admin ||
             (right == Right::kUpload && !tenant->upload.empty())) {
    return {tenant};
  }

  std::string reason = "changing adapters needs an admin key";
  if (right == Right::kUpload && tenants) {
    reason = "uploading and deleting need an admin key, or a tenant that has \"upload\" patterns";
  } else if (!admin) {
    reason = absl::StrCat("changing adapters is off: ",
                          tenant ? "the server has API keys" : "the address is not loopback",
                          ", and it was started without --admin_keys_file");
  }
  return {tenant ? tenant : anonymous_, absl::PermissionDeniedError(reason)};
}

}  // namespace loraplex
