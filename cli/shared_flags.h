// The flags that more than one subcommand accepts.

#ifndef LORAPLEX_CLI_SHARED_FLAGS_H_
#define LORAPLEX_CLI_SHARED_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "engine/executor.h"

ABSL_DECLARE_FLAG(std::string, grpc_address);
ABSL_DECLARE_FLAG(std::string, model);
ABSL_DECLARE_FLAG(std::optional<uint64_t>, seed);
ABSL_DECLARE_FLAG(std::string, expert_lora_layout);

namespace loraplex {

absl::StatusOr<ExpertLayout> ExpertLayoutFromFlag();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_SHARED_FLAGS_H_
