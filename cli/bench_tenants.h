// The flag with which `bench` plays several tenants at once.

#ifndef LORAPLEX_CLI_BENCH_TENANTS_H_
#define LORAPLEX_CLI_BENCH_TENANTS_H_

#include <cstdint>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/status/statusor.h"
#include "loadtest/benchmark.h"

namespace loraplex {

absl::CommandLineFlag* TenantFlag();

// Returns a load for each --tenant, or none if the flag is not given. A tenant's workload and key
// are those of the command line, with its own flags laid over it. The first tenant draws from
// `seed`, and the others from the numbers that follow.
absl::StatusOr<std::vector<TenantLoad>> TenantsFromFlags(uint64_t seed);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_BENCH_TENANTS_H_
