#ifndef LORAPLEX_SERVER_TEXT_TOKENIZER_CLASS_H_
#define LORAPLEX_SERVER_TEXT_TOKENIZER_CLASS_H_

#include <filesystem>

#include "absl/status/status.h"
#include "nlohmann/json.hpp"

namespace loraplex {

// Some tokenizer classes of transformers take only the vocabulary from tokenizer.json, and bring
// their own steps. If AutoTokenizer would pick such a class for the model in `folder`, this puts
// those steps into `document`, which is that folder's tokenizer.json.
absl::Status ApplyTokenizerClass(const std::filesystem::path& folder, nlohmann::json& document);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_CLASS_H_
