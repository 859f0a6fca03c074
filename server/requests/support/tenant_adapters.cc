#include "server/requests/support/tenant_adapters.h"

#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/adapters/adapter_names.h"

namespace loraplex {
namespace {

absl::Status Missing(std::string_view adapter) {
  return absl::NotFoundError(absl::StrCat(adapter, ": not found"));
}

// Returns the DescribeAdapter() with which the registry begins an error about one adapter.
std::string_view SubjectOf(std::string_view message) {
  constexpr std::string_view kStart = "adapter \"";
  for (size_t i = kStart.size(); message.starts_with(kStart) && i < message.size(); ++i) {
    if (message[i] == '"') return message.substr(0, i + 1);
    if (message[i] == '\\') ++i;
  }
  return "the adapter";
}

// The registry's own words list the folders nearby, and the bytes that other adapters hold.
absl::Status Discreet(const absl::Status& status) {
  const std::string_view adapter = SubjectOf(status.message());
  if (absl::IsNotFound(status)) return Missing(adapter);
  if (!absl::IsResourceExhausted(status)) return status;
  return absl::ResourceExhaustedError(
      absl::StrCat(adapter, ": does not fit in memory (--adapter_cache_bytes)"));
}

}  // namespace

absl::StatusOr<AdapterRegistry::Claim> ClaimFor(const Tenant& tenant, AdapterRegistry& registry,
                                                const std::string& id) {
  if (!tenant.MayUse(id)) return Missing(DescribeAdapter(id));
  absl::StatusOr<AdapterRegistry::Claim> claim = registry.ClaimId(id);
  if (claim.ok() || tenant.sees_server) return claim;
  return Discreet(claim.status());
}

AdapterRegistry::Ticket AcquireFor(const Tenant& tenant, AdapterRegistry& registry,
                                   std::vector<AdapterRegistry::Claim> claims,
                                   AdapterRegistry::Callback done, size_t lane) {
  auto answer = [sees_server = tenant.sees_server,
                 done = std::move(done)](absl::StatusOr<AdapterLease> lease) mutable {
    if (!lease.ok() && !sees_server) lease = Discreet(lease.status());
    done(std::move(lease));
  };
  return registry.Acquire(std::move(claims), std::move(answer), tenant.name, tenant.weight, lane);
}

}  // namespace loraplex
