#include "engine/speculation/guesser.h"

#include <algorithm>

namespace loraplex {
namespace {

// These keep their contexts' hashes apart from those of n-grams, in which -1 is the least token.
constexpr int32_t kSuccessionMark = -2;
constexpr int32_t kUnknownMark = -3;

}  // namespace

Guesser::Guesser(std::span<const int32_t> prompt, std::vector<int32_t> stop_tokens,
                 int32_t vocab_size, std::shared_ptr<History> history, int64_t& budget)
    : stop_tokens_(std::move(stop_tokens)),
      vocab_size_(vocab_size),
      prompt_tokens_(static_cast<int32_t>(prompt.size())),
      history_(std::move(history)),
      tokens_(prompt.begin(), prompt.end()),
      final_tokens_(prompt.size()) {
  if (history_) odds_ = history_->odds;
  index_.CatchUp(tokens_, budget);
  after_text_ = Look({});
}

Guesser::~Guesser() {
  if (history_) history_->odds = odds_;
}

Guesser::Outlook Guesser::Look(NgramIndex::Match before) const {
  const bool goes_on = before.length > 0 && tokens_[before.next] == tokens_.back();
  const NgramIndex::Match longer{before.next + 1,
                                 std::min(before.length + 1, NgramIndex::kLongest)};
  const NgramHashes end = HashEnd(tokens_);
  Outlook outlook{.match = index_.Find(tokens_, end, goes_on ? longer : NgramIndex::Match())};
  if (outlook.match.length > 0) {
    outlook.guesses.back() = {tokens_[outlook.match.next], Odds::OfMatch(outlook.match.length)};
  }
  if (!history_) return outlook;

  const int32_t after = index_.AfterLastToken(tokens_, end);
  const int32_t successor = after > prompt_tokens_ ? tokens_[after] : -1;
  outlook.contexts = {end[0], end[1], end[2],
                      HashWith(HashWith(end[0], kSuccessionMark), successor),
                      HashWith(0, kUnknownMark)};
  for (int32_t context = 0; context < Odds::kContexts; ++context) {
    if (context == Odds::kUnknownToken && outlook.guesses[Odds::kLastToken].token >= 0) continue;
    if (const History::Entry* entry = history_->Find(outlook.contexts[context])) {
      outlook.guesses[context] = {entry->token, Odds::OfHistory(context, entry->confidence)};
    }
  }
  return outlook;
}

void Guesser::Follow(int32_t token, int64_t& budget) {
  Learn(token);
  tokens_.resize(final_tokens_++);
  tokens_.push_back(token);
  index_.CatchUp(tokens_, budget);
  after_text_ = Look(after_text_.match);
}

void Guesser::Learn(int32_t token) {
  for (const Guess& guess : after_text_.guesses) {
    if (guess.token >= 0) odds_.Count(guess.kind, guess.token == token);
  }
  if (hints_[Odds::kDraftModel].empty()) odds_.Forget(Odds::kDraftModel);
  for (Odds::Kind kind = 0; kind < std::ssize(hints_); ++kind) {
    std::vector<int32_t>& hint = hints_[kind];
    if (hint.empty()) continue;
    const bool is_right = hint.front() == token;
    odds_.Count(kind, is_right);
    hint.erase(hint.begin(), is_right ? hint.begin() + 1 : hint.end());
  }
  if (!history_) return;
  const bool was_known = after_text_.guesses[Odds::kLastToken].token >= 0;
  for (int32_t context = 0; context < Odds::kContexts; ++context) {
    if (context == Odds::kUnknownToken && was_known) continue;
    history_->Learn(after_text_.contexts[context], token);
  }
}

float Guesser::BeginDraft() {
  tokens_.resize(final_tokens_);
  return Pick(after_text_);
}

float Guesser::ExtendDraft() {
  tokens_.push_back(picked_);
  return Pick(Look(match_after_draft_));
}

float Guesser::Pick(const Outlook& outlook) {
  match_after_draft_ = outlook.match;
  float best = 0;
  const auto consider = [&](const Guess& guess) {
    if (guess.token < 0 || guess.token >= vocab_size_ || odds_.Of(guess.kind) <= best) return;
    best = odds_.Of(guess.kind);
    picked_ = guess.token;
  };
  for (const Guess& guess : outlook.guesses) consider(guess);
  const std::span<const int32_t> drafted = draft();
  for (Odds::Kind kind = 0; kind < std::ssize(hints_); ++kind) {
    const std::vector<int32_t>& hint = hints_[kind];
    if (hint.size() > drafted.size() && std::equal(drafted.begin(), drafted.end(), hint.begin())) {
      consider({hint[drafted.size()], kind});
    }
  }
  return std::ranges::find(stop_tokens_, picked_) == stop_tokens_.end() ? best : 0;
}

}  // namespace loraplex
