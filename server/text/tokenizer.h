#ifndef LORAPLEX_SERVER_TEXT_TOKENIZER_H_
#define LORAPLEX_SERVER_TEXT_TOKENIZER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace loraplex {

class TokenTexts;
struct TokenizerPipeline;

// A BPE tokenizer that gives the ids and the text of Hugging Face's `tokenizers` library.
// Immutable and thread-safe.
class Tokenizer {
 public:
  // Reads a model's tokenizer.json as AutoTokenizer does. NOT_FOUND if `folder` has none;
  // INVALID_ARGUMENT, naming the cause, for a damaged file or a setting that is not supported.
  static absl::StatusOr<std::unique_ptr<const Tokenizer>> Load(const std::filesystem::path& folder);

  // Returns the tokenizer of the adapter in `folder`, or null if it does what this one does. That
  // is its tokenizer.json, or else this one with the tokens that the other kAddedTokenFiles add. It
  // may share this one's tables, and must not outlive it. INVALID_ARGUMENT as for Load(), and for
  // another vocabulary.
  absl::StatusOr<std::unique_ptr<const Tokenizer>> ForAdapter(
      const std::filesystem::path& folder) const;

  ~Tokenizer();

  // Returns a text that is equal for two tokenizers of one vocabulary if they do the same.
  std::string Describe() const;

  // Returns the id of the token that is spelled so, if there is one.
  std::optional<int32_t> IdOf(std::string_view token) const;

  // `add_special_tokens` adds what the tokenizer puts around a text, such as a
  // beginning-of-sequence token. Special tokens spelled out in `text` are always recognized.
  // INVALID_ARGUMENT if `text` is not UTF-8. Takes time nearly linear in the text's length.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens) const;

  // These return how many ids `add_special_tokens` puts before a text, and how many after it.
  size_t added_before() const;
  size_t added_after() const;

  // Returns each token as the vocabulary spells it, or an empty text for an id that it lacks. The
  // views last as long as the tokenizer. Each call takes a pass over the vocabulary.
  std::vector<std::string_view> Spell(std::span<const int32_t> ids) const;

  // Decodes a whole text to valid UTF-8. An id that the tokenizer lacks decodes to nothing.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // A bound on the bytes of text that `tokens` tokens can spell, so that a longer text can be
  // refused without encoding it. Bytes that the tokenizer would drop count against this limit too.
  int64_t MaxTextBytes(int64_t tokens) const;

  // For OutputDecoder.
  const TokenTexts& texts() const;

 private:
  explicit Tokenizer(std::unique_ptr<const TokenizerPipeline> pipeline);

  std::unique_ptr<const TokenizerPipeline> pipeline_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_H_
