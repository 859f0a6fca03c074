#include "cli/shared_flags.h"

#include "absl/flags/flag.h"

ABSL_FLAG(std::string, grpc_address, "127.0.0.1:50051", "HOST:PORT of the gRPC service.");
ABSL_FLAG(std::string, model, "", "The base model: a folder, or a Hugging Face hub id.");
ABSL_FLAG(std::optional<uint64_t>, seed, std::nullopt,
          "Makes the random draws repeatable. Default: new ones on every run.");
