#ifndef LORAPLEX_CLI_DRAFT_MODEL_H_
#define LORAPLEX_CLI_DRAFT_MODEL_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "engine/executor.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// Loads the model in the folder or with the hub id `name`, to draft for the one that `served`
// describes. `tokenizer` is the served model's, or null if it has none. A model whose token ids
// mean something else is refused before its weights are downloaded.
//
// The draft model runs on one rank of this process. Call this before the served model is loaded,
// since that takes whatever memory a GPU has left.
absl::StatusOr<std::unique_ptr<Executor>> LoadDraftModel(const std::string& name,
                                                         const ExecutorOptions& served,
                                                         const Tokenizer* tokenizer);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_DRAFT_MODEL_H_
