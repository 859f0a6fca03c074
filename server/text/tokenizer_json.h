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

// An added token as tokenizer.json lists it. AddedToken explains the first three flags.
struct AddedTokenEntry {
  std::string content;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
  // If set, the token is searched for after the text has been normalized, and else before.
  bool normalized = false;
  // If set, the token is left out of generated text.
  bool special = false;

  bool operator==(const AddedTokenEntry&) const = default;
};

// A TokenizerPipeline holds the stages of a tokenizer, in the order in which a text meets them.
struct TokenizerPipeline {
  AddedTokens raw_tokens;
  std::vector<std::function<std::string(std::string_view)>> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  std::shared_ptr<const Bpe> bpe;
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  TokenTexts texts;

  // All added tokens by their id. `raw_tokens` and `normalized_tokens` are built from them.
  std::map<int32_t, AddedTokenEntry> added_tokens;
  // These two fingerprints tell whether an adapter's tokenizer differs from the model's, however
  // the files spell it. The first covers the merges, and the second every other stage but the added
  // tokens.
  std::string merges_digest;
  std::string description;
  size_t longest_token_bytes = 0;
  // The largest factor by which the normalizers can shorten a text.
  double max_shrinkage = 1;
  // The largest factor by which the normalizers and the pre-tokenizers can lengthen a text.
  double max_growth = 1;

  std::string Normalize(std::string_view text) const {
    std::string normalized(text);
    for (const auto& normalizer : normalizers) normalized = normalizer(normalized);
    return normalized;
  }
};

// Builds the pipeline of the model in `folder`. The errors are those of Tokenizer::Load().
absl::StatusOr<TokenizerPipeline> ReadTokenizerJson(const std::filesystem::path& folder);

// Builds the pipeline of the adapter in `folder`, as Tokenizer::ForAdapter() describes. `base` must
// outlive the result.
absl::StatusOr<std::optional<TokenizerPipeline>> ReadAdapterTokenizer(
    const TokenizerPipeline& base, const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_JSON_H_
