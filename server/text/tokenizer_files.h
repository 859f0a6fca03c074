#ifndef LORAPLEX_SERVER_TEXT_TOKENIZER_FILES_H_
#define LORAPLEX_SERVER_TEXT_TOKENIZER_FILES_H_

#include <cstdint>

namespace loraplex {

// A larger tokenizer file is refused. The limit is several times the file size of the largest
// vocabularies, which have 260,000 tokens.
inline constexpr int64_t kMaxTokenizerFileBytes = int64_t{128} << 20;

// A folder may list its added tokens in any of these files.
inline constexpr const char* kAddedTokenFiles[] = {"tokenizer.json", "added_tokens.json",
                                                   "tokenizer_config.json"};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_FILES_H_
