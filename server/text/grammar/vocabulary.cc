#include "server/text/grammar/vocabulary.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"

namespace loraplex {
namespace {

constexpr char kSurrogateLead = '\xED';
// xgrammar keeps each token's text twice, and several indices.
constexpr int64_t kBytesPerToken = 128;

bool IsSurrogateTail(unsigned char byte) { return byte >= 0xA0 && byte <= 0xBF; }

}  // namespace

GrammarVocabulary::GrammarVocabulary(const TokenTexts& texts, int32_t size) {
  // xgrammar never allows a token whose text is empty.
  std::vector<std::string> spellings(size);
  for (int32_t id = 0; id < size; ++id) {
    const TokenText* text = texts.Find(id);
    if (text == nullptr || text->bytes.empty()) continue;
    const std::string& bytes = spellings[id] = text->bytes;
    bytes_ += 2 * std::ssize(bytes);
    if (text->is_special) special_tokens_.push_back(id);
    if (absl::StripAsciiWhitespace(bytes).empty()) whitespace_tokens_.push_back(id);
    if (IsSurrogateTail(bytes[0])) surrogate_tails_.push_back(id);
    const auto starts = [](char a, char b) { return a == kSurrogateLead && IsSurrogateTail(b); };
    if (std::ranges::adjacent_find(bytes, starts) != bytes.end()) surrogate_tokens_.push_back(id);
  }
  bytes_ += kBytesPerToken * size;
  info_ = xgrammar::TokenizerInfo(spellings, xgrammar::VocabType::RAW, size,
                                  /*stop_token_ids=*/std::vector<int32_t>());
}

bool GrammarVocabulary::MayLeadSurrogate(int32_t token) const {
  return info_.GetDecodedVocab()[token].ends_with(kSurrogateLead);
}

}  // namespace loraplex
