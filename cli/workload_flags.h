// The flags of `bench` that say what load to make.

#ifndef LORAPLEX_CLI_WORKLOAD_FLAGS_H_
#define LORAPLEX_CLI_WORKLOAD_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "loadtest/workload.h"

ABSL_DECLARE_FLAG(std::optional<int>, num_adapters);
ABSL_DECLARE_FLAG(std::string, adapter_prefix);

namespace loraplex {

std::vector<absl::CommandLineFlag*> WorkloadFlags();

// Builds the workload that the flags describe, and reads its trace if it has one. The ranges of the
// values are left for RunBenchmark() to check.
absl::StatusOr<Workload> WorkloadFromFlags(uint64_t seed);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_WORKLOAD_FLAGS_H_
