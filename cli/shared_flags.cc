#include "cli/shared_flags.h"

#include "absl/flags/flag.h"
#include "common/status_macros.h"
#include "engine/adapter_names.h"

ABSL_FLAG(std::string, grpc_address, "127.0.0.1:50051", "HOST:PORT of the gRPC service.");
ABSL_FLAG(std::string, model, "", "The base model: a folder, or a Hugging Face hub id.");
ABSL_FLAG(std::optional<uint64_t>, seed, std::nullopt,
          "Makes the random draws repeatable. Default: new ones on every run.");
ABSL_FLAG(std::string, expert_lora_layout, "auto",
          "The order of B's columns in adapters that pack all experts into one matrix: rank_major, "
          "grouped_by_expert, or auto for what the adapter's config says.");

namespace loraplex {

absl::StatusOr<ExpertLayout> ExpertLayoutFromFlag() {
  absl::StatusOr<ExpertLayout> layout = ParseExpertLayout(absl::GetFlag(FLAGS_expert_lora_layout));
  if (!layout.ok()) return Invalid("--expert_lora_layout ", layout.status().message());
  return layout;
}

}  // namespace loraplex
