// The flags that more than one subcommand accepts.

#ifndef LORAPLEX_CLI_SHARED_FLAGS_H_
#define LORAPLEX_CLI_SHARED_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/flags/declare.h"

ABSL_DECLARE_FLAG(std::string, grpc_address);
ABSL_DECLARE_FLAG(std::string, model);
ABSL_DECLARE_FLAG(std::optional<uint64_t>, seed);

#endif  // LORAPLEX_CLI_SHARED_FLAGS_H_
