#include "engine/speculation/odds.h"

#include <algorithm>
#include <bit>

namespace loraplex {
namespace {

constexpr float kWeightOfOutcome = 1.0F / 16;
constexpr float kForgottenShare = 1.0F / 128;
constexpr float kLeastOdds = 0.001F;

}  // namespace

const Odds::Table Odds::kUsual = {
    0.85, 0.7,                         // Forced text and the draft model.
    0.15, 0.3,  0.45, 0.6,  0.8, 0.9,  // Matches of 1, 2, 3, 4 to 7, 8 to 15 and 16 tokens.
    0.15, 0.3,  0.45, 0.65,            // The last token, by confidence.
    0.25, 0.45, 0.6,  0.8,             // The last two.
    0.45, 0.65, 0.8,  0.9,             // The last four.
    0.15, 0.35, 0.55, 0.75,            // A succession.
    0.05, 0.1,  0.2,  0.3,             // An unknown token.
};

Odds::Odds() : odds_(kUsual) {}

Odds::Kind Odds::OfMatch(int32_t length) {
  const auto width = static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(length)));
  return kFirstMatch + (length < 4 ? length - 1 : width);
}

Odds::Kind Odds::OfHistory(int32_t context, int32_t confidence) {
  return kFirstHistory + context * (kMostConfidence + 1) + confidence;
}

void Odds::Count(Kind kind, bool was_right) {
  float& odds = odds_[kind];
  odds = std::max(odds + kWeightOfOutcome * ((was_right ? 1.0F : 0.0F) - odds), kLeastOdds);
}

void Odds::Forget(Kind kind) { odds_[kind] += kForgottenShare * (kUsual[kind] - odds_[kind]); }

}  // namespace loraplex
