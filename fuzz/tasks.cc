// The input is a JSON object. Each member is written as the file of its name, and the folder is
// read as a classifier's and as one of sentence-transformers. "overrides" is a manifest's entry.

#include <filesystem>
#include <optional>
#include <string>

#include "common/adapter_files.h"
#include "common/json_file.h"
#include "fuzz/target.h"
#include "server/text/tasks/classifier_config.h"
#include "server/text/tasks/embedding_config.h"

namespace loraplex {
namespace {

std::filesystem::path WriteFolder(const nlohmann::json& files) {
  std::filesystem::path folder = WriteScratchFile(kModulesFile, "");
  for (const char* name : kAdapterFiles) {
    std::filesystem::create_directories((folder / name).parent_path());
    std::filesystem::remove(folder / name);
    if (files.contains(name)) WriteScratchFile(name, files.at(name).dump());
  }
  return folder;
}

void CheckClassifier(const std::filesystem::path& folder, const nlohmann::json& files) {
  constexpr int32_t kOutputs = 3;
  absl::StatusOr<ClassifierConfig> config = ReadClassifierConfig(folder, ReadModelPadToken(folder));
  if (!Accepted(config.status())) return;
  Require(!config->Fingerprint().empty());
  if (files.contains("overrides") &&
      !Accepted(OverrideClassifierConfig(files.at("overrides").dump(), *config))) {
    return;
  }
  Require(config->pad_token.value_or(0) >= 0);
  if (Accepted(FitLabels(kOutputs, *config))) Require(std::ssize(config->labels) == kOutputs);
}

void CheckEmbedding(const std::filesystem::path& folder) {
  Accepted(CheckAttentionIsCausal(folder));
  const absl::StatusOr<std::optional<EmbeddingConfig>> found = ReadEmbeddingConfig(folder);
  if (!Accepted(found.status()) || !*found) return;
  const EmbeddingConfig& config = **found;
  Require(config.max_tokens > 0 && config.dimensions > 0);
  Require(config.Fingerprint() != EmbeddingConfig().Fingerprint());
}

}  // namespace

void Fuzz(std::string_view input) {
  const absl::StatusOr<nlohmann::json> files = ParseJsonObject(input);
  if (!Accepted(files.status())) return;
  const std::filesystem::path folder = WriteFolder(*files);
  CheckClassifier(folder, *files);
  CheckEmbedding(folder);
}

}  // namespace loraplex
