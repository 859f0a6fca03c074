#ifndef LORAPLEX_SERVER_TEXT_TOKEN_TEXTS_H_
#define LORAPLEX_SERVER_TEXT_TOKEN_TEXTS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace loraplex {

// DecoderOptions sums up the decoder steps of a tokenizer.json as what they do to each token and to
// the start of a text. In this form, tokens can be decoded one at a time.
struct DecoderOptions {
  // If set, each character of a token stands for one byte. See FromByteLevel().
  bool byte_level = false;
  // In each token, the first string of each pair is replaced by the second, in this order.
  std::vector<std::pair<std::string, std::string>> replacements;
  // If set, a token such as <0x41> is a fallback byte, and stands for the byte 0x41.
  bool byte_fallback = false;
  // This string is removed from the first token of a whole text, before the replacements.
  std::string first_token_marker;
  // A whole text loses up to `strip_count` leading copies of `strip`.
  std::string strip;
  int strip_count = 0;

  bool operator==(const DecoderOptions&) const = default;
};

// What one token decodes to.
struct TokenText {
  // The bytes may begin or end in the middle of a character.
  std::string bytes;
  bool is_fallback_byte = false;
  bool is_special = false;
  // Whether the normalizer changed this added token's spelling. The `tokenizers` library does not
  // skip such a token, even if it is special.
  bool is_respelled = false;
};

// TokenTexts is the table from each id to the text that it decodes to. Const methods are
// thread-safe.
class TokenTexts {
 public:
  TokenTexts() = default;
  explicit TokenTexts(DecoderOptions options) : options_(std::move(options)) {}

  // Returns a table that has all of `base`'s tokens without copying them, and can take more. `base`
  // must outlive it.
  static TokenTexts Over(const TokenTexts& base);

  // Adds `token`, which is UTF-8 and spelled as in the vocabulary. It replaces an earlier token
  // with the same id.
  void Add(int32_t id, std::string_view token, bool is_special, bool is_respelled);

  // Returns null for an unknown id.
  const TokenText* Find(int32_t id) const;

  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // Returns what an id that Find() knows decodes to at the start of a text.
  const TokenText* FindFirst(int32_t id) const;

  // Removes from `text` what a whole text loses at its start.
  void StripStart(std::string& text) const;

  const DecoderOptions& options() const { return options_; }

 private:
  DecoderOptions options_;
  const TokenTexts* base_ = nullptr;
  absl::flat_hash_map<int32_t, TokenText> texts_;
  // What the tokens that contain `first_token_marker` decode to at the start of a text.
  absl::flat_hash_map<int32_t, TokenText> first_texts_;
};

// A TextJoiner joins tokens into valid UTF-8. It keeps back the bytes whose meaning depends on
// later tokens, such as the first half of a character.
class TextJoiner {
 public:
  // Takes the next token, and appends to `text` whatever later tokens can no longer change.
  void Append(const TokenText& token, std::string& text);

  // Appends the bytes that were kept back, as if the text ended here.
  void Flush(std::string& text);

  // Returns what Flush() would append, if that is whole characters, and else an empty string.
  std::string_view tentative_text() const;

 private:
  std::string kept_;
  // A run of fallback bytes is kept whole: one bad byte turns every byte of it into U+FFFD.
  bool in_fallback_run_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKEN_TEXTS_H_
