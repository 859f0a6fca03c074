#ifndef LORAPLEX_BACKENDS_MODELS_READ_DESCRIPTION_H_
#define LORAPLEX_BACKENDS_MODELS_READ_DESCRIPTION_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "backends/models/description.h"

namespace loraplex {

// Reads config.json and, if it is there, generation_config.json. Of a multimodal checkpoint it
// describes the language model. An architecture or setting that Loraplex would not compute as
// transformers does is refused by name.
absl::StatusOr<ModelDescription> ReadModelDescription(const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_READ_DESCRIPTION_H_
