#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_VOCABULARY_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_VOCABULARY_H_

#include <cstdint>
#include <vector>

#include "server/text/token_texts.h"
#include "xgrammar/tokenizer_info.h"

namespace loraplex {

// A GrammarVocabulary is a tokenizer's tokens as grammars need them. It knows no end tokens, so
// adapters that differ only in those share it and its grammars. Immutable and thread-safe.
class GrammarVocabulary {
 public:
  // Takes the ids below `size`, which is the number of logits. It keeps no reference to `texts`.
  GrammarVocabulary(const TokenTexts& texts, int32_t size);

  int32_t size() const { return info_.GetVocabSize(); }

  // Returns an estimate of the memory that it takes.
  int64_t bytes() const { return bytes_; }

  // Special tokens have their spellings here.
  const xgrammar::TokenizerInfo& info() const { return info_; }
  const std::vector<int32_t>& special_tokens() const { return special_tokens_; }
  const std::vector<int32_t>& whitespace_tokens() const { return whitespace_tokens_; }

  // xgrammar takes the bytes of a surrogate for a character, but they are not UTF-8. The first list
  // has the tokens that start a surrogate, and the second those that would after the byte 0xED.
  const std::vector<int32_t>& surrogate_tokens() const { return surrogate_tokens_; }
  const std::vector<int32_t>& surrogate_tails() const { return surrogate_tails_; }
  bool MayLeadSurrogate(int32_t token) const;

 private:
  xgrammar::TokenizerInfo info_{xgrammar::NullObj()};
  int64_t bytes_ = 0;
  std::vector<int32_t> special_tokens_;
  std::vector<int32_t> whitespace_tokens_;
  std::vector<int32_t> surrogate_tokens_;
  std::vector<int32_t> surrogate_tails_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_VOCABULARY_H_
