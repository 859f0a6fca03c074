#ifndef LORAPLEX_ENGINE_SPECULATION_ODDS_H_
#define LORAPLEX_ENGINE_SPECULATION_ODDS_H_

#include <array>
#include <cstdint>

namespace loraplex {

// Odds say how often each kind of guess at a token has lately been right. A kind is a source of
// guesses together with the strength of its evidence.
class Odds {
 public:
  using Kind = int32_t;

  // A history is asked what followed each of these.
  enum Context : int32_t {
    kLastToken,
    kLastTwo,
    kLastFour,
    // This is the last token with what followed it the time before in this answer. It tells apart
    // the separators of a record, whatever values lie between them.
    kSuccession,
    // This stands for every token that the history does not know.
    kUnknownToken,
    kContexts,
  };
  static constexpr int32_t kMostConfidence = 3;

  static constexpr Kind kForced = 0;
  static constexpr Kind kDraftModel = 1;
  // Returns the kind for an earlier place in the text at which `length` tokens match, from 1 to 16.
  static Kind OfMatch(int32_t length);
  static Kind OfHistory(int32_t context, int32_t confidence);

  // They start from what is usual for text. Those values matter only for an adapter's first tokens.
  Odds();

  // The result is always above 0.
  float Of(Kind kind) const { return odds_[kind]; }

  void Count(Kind kind, bool was_right);

  // Moves the odds slightly towards their start, so that a kind that is not tried gets a new
  // chance.
  void Forget(Kind kind);

 private:
  static constexpr Kind kFirstMatch = 2;
  static constexpr Kind kFirstHistory = 8;
  using Table = std::array<float, kFirstHistory + kContexts*(kMostConfidence + 1)>;

  static const Table kUsual;

  Table odds_;
};

}  // namespace loraplex

#endif  // LORAPLEX_ENGINE_SPECULATION_ODDS_H_
