#ifndef LORAPLEX_SERVER_TEXT_TOKENIZER_JSON_H_
#define LORAPLEX_SERVER_TEXT_TOKENIZER_JSON_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/added_tokens.h"
#include "server/text/bpe.h"
#include "server/text/pre_tokenizers.h"
#include "server/text/token_texts.h"

namespace loraplex {

struct AddedTokenEntry {
  std::string content;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
  bool normalized = false;
  bool special = false;

  bool operator==(const AddedTokenEntry&) const = default;
};

// The stages of a tokenizer, in the order in which a text meets them.
struct TokenizerPipeline {
  AddedTokens raw_tokens;
  std::vector<std::function<std::string(std::string_view)>> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  std::shared_ptr<const Bpe> bpe;
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  TokenTexts texts;

  // By id: what `raw_tokens` and `normalized_tokens` were made from.
  std::map<int32_t, AddedTokenEntry> added_tokens;
  // These are equal for two pipelines whose merges, and whose other stages but the added tokens, do
  // the same, however their files spell them.
  std::string merges_digest;
  std::string description;
  size_t longest_token_bytes = 0;
  // The most times that the normalizers can shorten a text.
  double max_shrinkage = 1;
  // The most times that they and the pre-tokenizers can lengthen it.
  double max_growth = 1;

  std::string Normalize(std::string_view text) const {
    std::string normalized(text);
    for (const auto& normalizer : normalizers) normalized = normalizer(normalized);
    return normalized;
  }
};

// Errors are those of Tokenizer::Load.
absl::StatusOr<TokenizerPipeline> ReadTokenizerJson(const std::filesystem::path& folder);

// As Tokenizer::ForAdapter. `base` must outlive the result.
absl::StatusOr<std::optional<TokenizerPipeline>> ReadAdapterTokenizer(
    const TokenizerPipeline& base, const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_JSON_H_
