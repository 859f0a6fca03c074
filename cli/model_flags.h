// The flags and helpers that are shared by the subcommands that load a model.

#ifndef LORAPLEX_CLI_MODEL_FLAGS_H_
#define LORAPLEX_CLI_MODEL_FLAGS_H_

#include <filesystem>
#include <memory>
#include <string>

#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "server/text/tokenizer.h"

ABSL_DECLARE_FLAG(std::string, revision);
ABSL_DECLARE_FLAG(bool, random_weights);

namespace loraplex {

// Gives the folder of --model at --revision, and downloads it if need be. A model that its configs
// show to be unsupported is refused before its weights are fetched.
absl::StatusOr<std::filesystem::path> FindModelFolder();

// Gives the absolute folder of an adapter that the operator has named by its folder or its hub id,
// and downloads it if need be.
absl::StatusOr<std::filesystem::path> FindAdapterFolder(const std::string& adapter);

// Loads the tokenizer of the model in `folder`. Returns null if the model has none.
absl::StatusOr<std::unique_ptr<const Tokenizer>> LoadTokenizer(const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_MODEL_FLAGS_H_
