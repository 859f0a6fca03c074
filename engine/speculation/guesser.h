#ifndef LORAPLEX_ENGINE_SPECULATION_GUESSER_H_
#define LORAPLEX_ENGINE_SPECULATION_GUESSER_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/speculation/history.h"
#include "engine/speculation/ngram_index.h"
#include "engine/speculation/odds.h"

namespace loraplex {

// A Guesser drafts one sequence's next tokens, one at a time. For each it takes the guess with the
// best odds among four sources: the sequence's own text, its history, forced text and a draft
// model.
//
// Every final token is compared with each source's guess at it, whether or not a step verified
// that. So the odds follow the text at no cost in rows, even while nothing is drafted. Not
// thread-safe.
class Guesser {
 public:
  // No draft holds a stop token, or one outside the vocabulary. `history` may be null. `budget` is
  // as in NgramIndex::CatchUp(), here and in Follow().
  Guesser(std::span<const int32_t> prompt, std::vector<int32_t> stop_tokens, int32_t vocab_size,
          std::shared_ptr<History> history, int64_t& budget);
  Guesser(const Guesser&) = delete;

  // Leaves the odds to the history.
  ~Guesser();

  // Takes the sequence's next final token, and forgets the draft.
  void Follow(int32_t token, int64_t& budget);

  // These say what a source expects after the final tokens. That holds until a token differs.
  void SetForced(std::vector<int32_t> tokens) { hints_[Odds::kForced] = std::move(tokens); }
  void SetModelled(std::vector<int32_t> tokens) { hints_[Odds::kDraftModel] = std::move(tokens); }

  // Empties the draft. Returns the odds of the token that would come first in it, or 0 if none
  // would.
  float BeginDraft();

  // Appends that token to the draft. Returns the odds of the next one if the draft is right, or 0.
  float ExtendDraft();

  // These two spans are valid until the next change. The text is the prompt and the final tokens.
  std::span<const int32_t> text() const { return std::span(tokens_).first(final_tokens_); }
  std::span<const int32_t> draft() const { return std::span(tokens_).subspan(final_tokens_); }

  float model_odds() const { return odds_.Of(Odds::kDraftModel); }

 private:
  struct Guess {
    // This is -1 if the source has no guess.
    int32_t token = -1;
    Odds::Kind kind = 0;
  };

  // An Outlook is what the text and the history expect after some token.
  struct Outlook {
    NgramIndex::Match match;
    std::array<uint64_t, Odds::kContexts> contexts = {};
    // There is one for each context, and then one for the match.
    std::array<Guess, Odds::kContexts + 1> guesses;
  };

  // Returns the outlook after all of `tokens_`. `before` was the match before the last of them.
  Outlook Look(NgramIndex::Match before) const;
  // Picks the draft's next token, and returns its odds.
  float Pick(const Outlook& outlook);
  void Learn(int32_t token);

  const std::vector<int32_t> stop_tokens_;
  const int32_t vocab_size_;
  const int32_t prompt_tokens_;
  const std::shared_ptr<History> history_;
  // These are the text and then the draft.
  std::vector<int32_t> tokens_;
  size_t final_tokens_;
  NgramIndex index_;
  Odds odds_;
  // These are by their kinds.
  std::array<std::vector<int32_t>, 2> hints_;
  Outlook after_text_;
  NgramIndex::Match match_after_draft_;
  int32_t picked_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_GUESSER_H_
