#include "cli/model_flags.h"

#include "absl/flags/flag.h"
#include "backends/checkpoint/hub/resolve_model.h"
#include "backends/executor_options.h"
#include "cli/shared_flags.h"
#include "spdlog/spdlog.h"

ABSL_FLAG(bool, random_weights, false,
          "Draws the weights instead of reading them, so that the model needs only config.json.");
ABSL_FLAG(std::string, dtype, loraplex::ExecutorOptions().dtype,
          "auto, float32, bfloat16 or float16.");

namespace loraplex {

absl::StatusOr<std::filesystem::path> FindModelFolder() {
  const bool random_weights = absl::GetFlag(FLAGS_random_weights);
  return ResolveModel(absl::GetFlag(FLAGS_model),
                      random_weights ? ModelFiles::kNoWeights : ModelFiles::kAll);
}

absl::StatusOr<std::unique_ptr<const Tokenizer>> LoadTokenizer(
    const std::filesystem::path& folder) {
  absl::StatusOr<std::unique_ptr<const Tokenizer>> tokenizer = Tokenizer::Load(folder);
  if (!absl::IsNotFound(tokenizer.status())) return tokenizer;
  spdlog::info("the model has no tokenizer.json, so prompts must be token ids");
  return nullptr;
}

}  // namespace loraplex
