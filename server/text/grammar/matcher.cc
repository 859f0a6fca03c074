#include "server/text/grammar/matcher.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/status_macros.h"
#include "server/text/grammar/work_limit.h"

namespace loraplex {
namespace {

constexpr WorkLimits kMaskLimits = {.cpu_time = absl::Seconds(1), .bytes = int64_t{64} << 20};
constexpr WorkLimits kForcedTextLimits = {.cpu_time = absl::Milliseconds(10),
                                          .bytes = kMaskLimits.bytes};

// A token's id and its text.
using Spelling = std::pair<int32_t, std::string>;

auto FirstAbove(const std::vector<Spelling>& sorted, std::string_view text) {
  return std::ranges::upper_bound(
      sorted, text, {}, [](const Spelling& entry) -> std::string_view { return entry.second; });
}

// Returns the longest token with which `text` starts, or null.
const Spelling* LongestToken(const std::vector<Spelling>& sorted, std::string_view text) {
  for (auto above = FirstAbove(sorted, text); above != sorted.begin();) {
    const Spelling& below = *std::prev(above);
    if (text.starts_with(below.second)) return &below;
    // Any token that fits sorts before this one, and so is within what the two texts share.
    text = text.substr(0, std::ranges::mismatch(text, below.second).in1 - text.begin());
    above = FirstAbove(sorted, text);
  }
  return nullptr;
}

bool StartsALongerToken(const std::vector<Spelling>& sorted, std::string_view text) {
  const auto above = FirstAbove(sorted, text);
  return above != sorted.end() && above->second.starts_with(text);
}

}  // namespace

absl::StatusOr<int64_t> Matcher::Advance(std::optional<int32_t> token, TokenBits& mask) {
  if (!state_ && !taken_.empty()) RETURN_IF_ERROR(Rebuild());
  int64_t words = std::ssize(mask.words);
  DLTensor tensor{.data = mask.words.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &words};
  const int32_t surplus = std::exchange(surplus_tokens_, 0);
  bool accepted = true;
  const absl::StatusOr<int64_t> grown = RunWithin(kMaskLimits, [&] {
    if (!state_) {
      state_.emplace(grammar_);
    } else if (surplus > 0) {
      state_->Rollback(surplus);
    }
    if (token) accepted = state_->AcceptToken(*token);
    state_->FillNextTokenBitmask(&tensor);
  });
  if (!grown.ok()) {
    state_.reset();
    return grown.status();
  }
  if (!accepted) return absl::InternalError("the grammar refuses a token that it has allowed");

  const size_t room = taken_.capacity();
  if (token) {
    const std::string_view text = vocabulary_.info().GetDecodedVocab()[*token];
    const std::string_view start = absl::StripTrailingAsciiWhitespace(text);
    const int64_t before = start.empty() ? trailing_whitespace() : 0;
    taken_.push_back(
        {*token, bytes() + std::ssize(text), before + std::ssize(text) - std::ssize(start)});
  }
  return *grown + std::exchange(unreported_bytes_, 0) +
         static_cast<int64_t>((taken_.capacity() - room) * sizeof(Taken));
}

// The new state takes the place of one that was reported, so its growth is not.
absl::Status Matcher::Rebuild() {
  surplus_tokens_ = 0;
  absl::Status status = RunWithin(kMaskLimits, [&] { state_.emplace(grammar_); }).status();
  for (auto next = taken_.begin(); status.ok() && next != taken_.end(); ++next) {
    status = RunWithin(kMaskLimits, [&] { state_->AcceptToken(next->token); }).status();
  }
  if (!status.ok()) state_.reset();
  return status;
}

void Matcher::Rewind(int32_t tokens) {
  if (tokens >= std::ssize(taken_)) return;
  surplus_tokens_ += static_cast<int32_t>(taken_.size()) - tokens;
  taken_.resize(tokens);
  if (bytes() >= forced_from_) return;
  forced_.clear();
  forced_from_ = 0;
}

void Matcher::FindForcedText() {
  forced_from_ = bytes();
  const absl::StatusOr<int64_t> grown =
      RunWithin(kForcedTextLimits, [&] { forced_ = state_->FindJumpForwardString(); });
  if (grown.ok()) {
    unreported_bytes_ += *grown;
    return;
  }
  state_.reset();
  looks_ahead_ = false;
}

std::vector<int32_t> Matcher::ForcedTokens(size_t most) {
  if (looks_ahead_ && state_ && bytes() >= forced_from_ + std::ssize(forced_)) FindForcedText();
  std::vector<int32_t> tokens;
  if (!looks_ahead_) return tokens;
  const std::vector<Spelling>& sorted = vocabulary_.info().GetSortedDecodedVocab();
  std::string_view text = forced_;
  text.remove_prefix(std::min<size_t>(bytes() - forced_from_, text.size()));
  while (tokens.size() < most && !text.empty() && !StartsALongerToken(sorted, text)) {
    const Spelling* const longest = LongestToken(sorted, text);
    if (longest == nullptr) break;
    tokens.push_back(longest->first);
    text.remove_prefix(longest->second.size());
  }
  return tokens;
}

}  // namespace loraplex
