#include "cli/model_flags.h"

#include <system_error>

#include "absl/flags/flag.h"
#include "backends/hub/resolve_model.h"
#include "backends/models/read_description.h"
#include "backends/quantization/quantization_config.h"
#include "cli/shared_flags.h"
#include "cli/terminal.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

ABSL_FLAG(std::string, revision, "",
          "The branch, tag or commit of a --model on the hub. Default: main.");
ABSL_FLAG(bool, random_weights, false,
          "Draws the weights instead of reading them, so that the model needs only config.json.");

namespace loraplex {
namespace {

absl::Status CheckSupported(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const ModelDescription model, ReadModelDescription(folder));
  return QuantizationConfig::Read(folder, model.names).status();
}

}  // namespace

absl::StatusOr<std::filesystem::path> FindModelFolder() {
  std::string model = absl::GetFlag(FLAGS_model);
  if (const std::string revision = absl::GetFlag(FLAGS_revision); !revision.empty()) {
    if (std::error_code ignored; std::filesystem::exists(model, ignored)) {
      return Invalid("--revision is for a model on the hub, and --model names a local one");
    }
    const size_t at = model.find('@');
    if (at != model.npos && model.substr(at + 1) != revision) {
      return Invalid("--model ends in another revision than --revision names");
    }
    model = absl::StrCat(model.substr(0, at), "@", revision);
  }
  const bool random_weights = absl::GetFlag(FLAGS_random_weights);
  return ResolveModel(model, random_weights ? ModelFiles::kNoWeights : ModelFiles::kAll,
                      CheckSupported);
}

absl::StatusOr<std::filesystem::path> FindAdapterFolder(const std::string& adapter) {
  std::error_code error;
  if (std::filesystem::is_directory(adapter, error))
    return std::filesystem::absolute(adapter, error);
  if (std::filesystem::exists(adapter, error)) {
    return Invalid(Quoted(adapter), " is a file; name the folder that holds adapter_config.json");
  }
  absl::StatusOr<std::filesystem::path> snapshot =
      ResolveHubAdapter(adapter, "", /*allow_stale=*/true);
  RETURN_IF_ERROR(WithContext(snapshot.status(), "no such folder, and as a hub id"));
  return snapshot;
}

absl::StatusOr<std::unique_ptr<const Tokenizer>> LoadTokenizer(
    const std::filesystem::path& folder) {
  absl::StatusOr<std::unique_ptr<const Tokenizer>> tokenizer = Tokenizer::Load(folder);
  if (!absl::IsNotFound(tokenizer.status())) return tokenizer;
  spdlog::info("the model has no tokenizer.json, so prompts must be token ids");
  return nullptr;
}

}  // namespace loraplex
