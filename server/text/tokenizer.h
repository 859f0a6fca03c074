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

// A Tokenizer turns text into token ids and back, with the same results as Hugging Face's
// `tokenizers` library. Only byte-pair encoding is supported. It never changes once it is loaded,
// so threads may share it.
class Tokenizer {
 public:
  // Reads a model's tokenizer.json as AutoTokenizer does. Returns NOT_FOUND if `folder` has none,
  // and INVALID_ARGUMENT, naming the cause, for a damaged file or a setting that is not supported.
  static absl::StatusOr<std::unique_ptr<const Tokenizer>> Load(const std::filesystem::path& folder);

  // Returns the tokenizer of the adapter in `folder`, or null if it would behave like this one. An
  // adapter with a tokenizer.json uses that file. Any other uses this tokenizer, with the tokens
  // that its other kAddedTokenFiles add. The result may share this tokenizer's tables, and must not
  // outlive it. The errors are those of Load(), and INVALID_ARGUMENT if the vocabulary is another
  // one.
  absl::StatusOr<std::unique_ptr<const Tokenizer>> ForAdapter(
      const std::filesystem::path& folder) const;

  ~Tokenizer();

  // Returns a fingerprint of this tokenizer's steps and added tokens. Two tokenizers with the same
  // vocabulary and the same fingerprint behave alike.
  std::string Describe() const;

  // Returns the id of the token that is spelled `token`, if there is one.
  std::optional<int32_t> IdOf(std::string_view token) const;

  // Returns the ids of `text`. `add_special_tokens` adds what the tokenizer puts around a text,
  // such as a beginning-of-sequence token. Special tokens spelled out in `text` are always
  // recognized. Returns INVALID_ARGUMENT if `text` is not UTF-8. Takes time nearly linear in the
  // text's length.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens) const;

  // These return how many ids `add_special_tokens` puts before a text, and how many after it.
  size_t added_before() const;
  size_t added_after() const;

  // Returns each token as the vocabulary spells it, or an empty text for an id that it lacks. The
  // views last as long as the tokenizer. Each call takes a pass over the vocabulary.
  std::vector<std::string_view> Spell(std::span<const int32_t> ids) const;

  // Decodes a whole text to valid UTF-8. An id that the tokenizer lacks decodes to nothing.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // Returns a bound on the bytes of text that `tokens` tokens can spell, so that a longer text can
  // be refused without encoding it. Bytes that the tokenizer would drop count against this limit
  // too.
  int64_t MaxTextBytes(int64_t tokens) const;

  // Returns the table with which an OutputDecoder decodes one token at a time.
  const TokenTexts& texts() const;

 private:
  explicit Tokenizer(std::unique_ptr<const TokenizerPipeline> pipeline);

  std::unique_ptr<const TokenizerPipeline> pipeline_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKENIZER_H_
