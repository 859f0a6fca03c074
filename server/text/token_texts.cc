#include "server/text/token_texts.h"

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "server/text/unicode.h"

namespace loraplex {
namespace {

TokenText Spell(std::string token, const DecoderOptions& options) {
  if (options.byte_level) return {.bytes = FromByteLevel(token)};
  for (const auto& [from, to] : options.replacements) absl::StrReplaceAll({{from, to}}, &token);
  std::string byte;
  if (options.byte_fallback && token.size() == 6 && token.starts_with("<0x") &&
      token.ends_with('>') && absl::HexStringToBytes(token.substr(3, 2), &byte)) {
    return {.bytes = std::move(byte), .is_fallback_byte = true};
  }
  return {.bytes = std::move(token)};
}

}  // namespace

TokenTexts TokenTexts::Over(const TokenTexts& base) {
  TokenTexts texts(base.options_);
  texts.base_ = &base;
  return texts;
}

void TokenTexts::Add(int32_t id, std::string_view token, bool is_special, bool is_respelled) {
  TokenText& text = texts_[id] = Spell(std::string(token), options_);
  text.is_special = is_special;
  text.is_respelled = is_respelled;
  const std::string& marker = options_.first_token_marker;
  if (!marker.empty() && absl::StrContains(token, marker)) {
    first_texts_[id] = Spell(absl::StrReplaceAll(token, {{marker, ""}}), options_);
  }
}

const TokenText* TokenTexts::Find(int32_t id) const {
  const auto entry = texts_.find(id);
  if (entry != texts_.end()) return &entry->second;
  return base_ ? base_->Find(id) : nullptr;
}

const TokenText* TokenTexts::FindFirst(int32_t id) const {
  if (!texts_.contains(id)) return base_->FindFirst(id);
  return first_texts_.contains(id) ? &first_texts_.at(id) : &texts_.at(id);
}

std::string TokenTexts::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::string text;
  TextJoiner joiner;
  bool is_first = true;
  for (const int32_t id : ids) {
    const TokenText* token = Find(id);
    if (token == nullptr) continue;
    if (skip_special_tokens && token->is_special && !token->is_respelled) continue;
    if (std::exchange(is_first, false)) token = FindFirst(id);
    joiner.Append(*token, text);
  }
  joiner.Flush(text);
  StripStart(text);
  return text;
}

void TokenTexts::StripStart(std::string& text) const {
  for (int i = 0; i < options_.strip_count && text.starts_with(options_.strip); ++i) {
    text.erase(0, options_.strip.size());
  }
}

void TextJoiner::Append(const TokenText& token, std::string& text) {
  if (token.is_fallback_byte != in_fallback_run_) Flush(text);
  in_fallback_run_ = token.is_fallback_byte;
  kept_ += token.bytes;
  if (!in_fallback_run_) kept_.erase(0, kept_.size() - AppendWholeCharacters(kept_, text));
}

void TextJoiner::Flush(std::string& text) {
  if (IsUtf8(kept_)) {
    text += kept_;
  } else {
    for (size_t n = in_fallback_run_ ? kept_.size() : 1; n > 0; --n) text += kReplacementCharacter;
  }
  kept_.clear();
}

std::string_view TextJoiner::tentative_text() const {
  return IsUtf8(kept_) ? kept_ : std::string_view();
}

}  // namespace loraplex
