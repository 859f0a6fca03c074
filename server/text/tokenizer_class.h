#ifndef LORAPLEX_SERVER_TEXT_TOKENIZER_CLASS_H_
#define LORAPLEX_SERVER_TEXT_TOKENIZER_CLASS_H_

#include <filesystem>

#include "absl/status/status.h"
#include "nlohmann/json.hpp"

namespace loraplex {

// AutoTokenizer does not always run tokenizer.json as it is written. Some of its classes take only
// the vocabulary from that file and bring their own steps, and tokenizer_config.json can add tokens
// or ask for another regex. This function makes the same changes to `document`, which is the parsed
// tokenizer.json of the model in `folder`.
absl::Status ApplyTokenizerClass(const std::filesystem::path& folder, nlohmann::json& document);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_CLASS_H_
