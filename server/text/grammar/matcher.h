#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_MATCHER_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_MATCHER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/token_constraint.h"
#include "server/text/grammar/vocabulary.h"
#include "xgrammar/matcher.h"

namespace loraplex {

// A Matcher follows one answer through a compiled grammar, with a limit on the work for each token.
// It can take tokens back, even one on which it has failed. Not thread-safe.
class Matcher {
 public:
  // Both must outlive the matcher.
  Matcher(const xgrammar::CompiledGrammar& grammar, const GrammarVocabulary& vocabulary)
      : grammar_(grammar), vocabulary_(vocabulary) {}

  // Takes `token`, if there is one, and fills `mask` with the tokens that the grammar allows next.
  // Returns by how many bytes the matcher has grown since the last call. The errors are those of
  // RunWithin(), and INTERNAL if the grammar does not allow `token`.
  absl::StatusOr<int64_t> Advance(std::optional<int32_t> token, TokenBits& mask);

  // Takes back all but the first `tokens` tokens. The next call must be Advance() with a token.
  void Rewind(int32_t tokens);

  // Returns up to `most` tokens that spell the start of the text which the grammar now forces. It
  // leaves out a last one that the model might join with what follows.
  std::vector<int32_t> ForcedTokens(size_t most);

  // Whether the answer may end here. This is valid right after Advance() has succeeded.
  bool is_complete() const { return state_->IsCompleted(); }

  int32_t tokens() const { return static_cast<int32_t>(taken_.size()); }

  // Returns how many bytes of whitespace the answer ends with.
  int64_t trailing_whitespace() const { return taken_.empty() ? 0 : taken_.back().whitespace; }

 private:
  // A token of the answer. The other two fields describe the text up to its end.
  struct Taken {
    int32_t token = 0;
    int64_t bytes = 0;
    int64_t whitespace = 0;
  };

  int64_t bytes() const { return taken_.empty() ? 0 : taken_.back().bytes; }
  absl::Status Rebuild();
  void FindForcedText();

  const xgrammar::CompiledGrammar& grammar_;
  const GrammarVocabulary& vocabulary_;
  std::vector<Taken> taken_;
  // This is empty before the first call, and after work that was stopped midway.
  std::optional<xgrammar::GrammarMatcher> state_;
  // `state_` still has this many tokens beyond `taken_`.
  int32_t surplus_tokens_ = 0;
  int64_t unreported_bytes_ = 0;
  // The grammar forces this text from byte `forced_from_` of the answer on. It is kept because
  // finding it again for each of its tokens would take quadratic time.
  std::string forced_;
  int64_t forced_from_ = 0;
  // This is cleared for good once a forced text has taken too long to find.
  bool looks_ahead_ = true;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_MATCHER_H_
