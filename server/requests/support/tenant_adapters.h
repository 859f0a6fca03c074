#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_TENANT_ADAPTERS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_TENANT_ADAPTERS_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_registry.h"
#include "server/ops/tenants.h"

// A call reaches the adapters that it names only through these functions, which are the registry's
// ClaimId() and Acquire() as one tenant sees them. To that tenant, an adapter that it may not use
// is missing, and the registry is not even asked about it. An error tells a tenant of
// --tenants_file nothing about the server's folders or about what else is in memory.

namespace loraplex {

// `id` must have passed CheckAdapterId().
absl::StatusOr<AdapterRegistry::Claim> ClaimFor(const Tenant& tenant, AdapterRegistry& registry,
                                                const std::string& id);

AdapterRegistry::Ticket AcquireFor(const Tenant& tenant, AdapterRegistry& registry,
                                   std::vector<AdapterRegistry::Claim> claims,
                                   AdapterRegistry::Callback done, size_t lane = 0);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_TENANT_ADAPTERS_H_
