// The flags that more than one subcommand accepts.

#ifndef LORAPLEX_CLI_SHARED_FLAGS_H_
#define LORAPLEX_CLI_SHARED_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "engine/executor.h"
#include "loadtest/client_credentials.h"

ABSL_DECLARE_FLAG(std::string, grpc_address);
ABSL_DECLARE_FLAG(std::string, model);
ABSL_DECLARE_FLAG(std::vector<std::string>, adapters);
ABSL_DECLARE_FLAG(bool, json);
ABSL_DECLARE_FLAG(std::optional<uint64_t>, seed);
ABSL_DECLARE_FLAG(std::string, expert_lora_layout);
ABSL_DECLARE_FLAG(std::string, tls_cert_file);
ABSL_DECLARE_FLAG(std::string, tls_key_file);

namespace loraplex {

absl::StatusOr<ExpertLayout> ExpertLayoutFromFlag();

// Returns `flags`, followed by the connection flags, with which a client reaches its server.
std::vector<absl::CommandLineFlag*> WithConnectionFlags(std::vector<absl::CommandLineFlag*> flags);

// Returns the credentials that the connection flags give, and reads the files that they name.
absl::StatusOr<ClientCredentials> CredentialsFromFlags();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_SHARED_FLAGS_H_
