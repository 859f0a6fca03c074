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

// The decoders of a tokenizer.json, reduced to what they do to each token and to a text's start.
struct DecoderOptions {
  bool byte_level = false;
  // Applied to each token in turn.
  std::vector<std::pair<std::string, std::string>> replacements;
  // <0x41> is the byte 0x41.
  bool byte_fallback = false;
  // Removed from a whole text's first token, before the replacements.
  std::string first_token_marker;
  // A whole text loses up to `strip_count` leading copies of `strip`.
  std::string strip;
  int strip_count = 0;

  bool operator==(const DecoderOptions&) const = default;
};

struct TokenText {
  // Need not be whole characters.
  std::string bytes;
  bool is_fallback_byte = false;
  bool is_special = false;
  // `tokenizers` does not skip a special token that the normalizer has respelled.
  bool is_respelled = false;
};

// What each id decodes to. Const methods are thread-safe.
class TokenTexts {
 public:
  TokenTexts() = default;
  explicit TokenTexts(DecoderOptions options) : options_(std::move(options)) {}

  // Starts with all of `base`'s tokens, and copies none. `base` must outlive it.
  static TokenTexts Over(const TokenTexts& base);

  // `token` is UTF-8, spelled as in the vocabulary. It replaces an earlier one with that id.
  void Add(int32_t id, std::string_view token, bool is_special, bool is_respelled);

  // Null for an unknown id.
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
  // For the tokens that hold `first_token_marker`.
  absl::flat_hash_map<int32_t, TokenText> first_texts_;
};

// Joins tokens into valid UTF-8, keeping the bytes whose text depends on the tokens to come.
class TextJoiner {
 public:
  // Appends to `text` what is certain after `token`.
  void Append(const TokenText& token, std::string& text);

  // Appends what is kept, as at the end of a text.
  void Flush(std::string& text);

  // What Flush would append if it is whole characters, or else nothing.
  std::string_view tentative_text() const;

 private:
  std::string kept_;
  // A run of fallback bytes is kept whole: one bad byte turns every byte of it into U+FFFD.
  bool in_fallback_run_ = false;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_TOKEN_TEXTS_H_
