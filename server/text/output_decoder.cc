#include "server/text/output_decoder.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace loraplex {
namespace {

// A special token is held as a mark of bytes that UTF-8 never has. So no stop string matches a part
// of its spelling, and the mark is easy to drop.
constexpr unsigned char kLeastMarkByte = 0xF8;

bool IsMarkByte(unsigned char byte) { return byte >= kLeastMarkByte; }

std::string MarkOf(int32_t id) {
  std::string mark = "\xFF";
  for (int shift = 0; shift < 32; shift += 2) {
    mark += static_cast<char>(kLeastMarkByte + (id >> shift & 3));
  }
  return mark;
}

// Removes what a whole text loses at its start, behind any marks. False if there is no text yet.
bool StripStartBehindMarks(const TokenTexts& texts, std::string& held) {
  const auto start = std::ranges::find_if_not(held, IsMarkByte);
  if (start == held.end()) return false;
  std::string text(start, held.end());
  texts.StripStart(text);
  held.replace(start, held.end(), text);
  return true;
}

}  // namespace

OutputDecoder::OutputDecoder(const Tokenizer& tokenizer, std::vector<std::string> stop_strings,
                             bool starts_text, KeptText kept)
    : texts_(&tokenizer.texts()),
      kept_(kept),
      stop_strings_(std::move(stop_strings)),
      before_first_token_(starts_text),
      before_first_text_(starts_text) {
  std::erase(stop_strings_, "");
  given_stops_ = stop_strings_.size();
}

std::string OutputDecoder::Push(int32_t id) {
  const TokenText* token = texts_->Find(id);
  ++tokens_;
  if (stopped_ || token == nullptr) return "";
  if (!token->is_special || kept_.special_tokens) {
    if (std::exchange(before_first_token_, false)) token = texts_->FindFirst(id);
    joiner_.Append(*token, held_);
  } else if (!HoldSpecial(id, *token)) {
    return "";
  }
  if (before_first_text_) before_first_text_ = !StripStartBehindMarks(*texts_, held_);
  // A newline is a fallback byte in some vocabularies, and must stop the output without delay.
  if (!stop_strings_.empty()) CutAtStop(joiner_.tentative_text());
  if (stopped_) return Release(held_.size());

  // Stop strings are UTF-8 and whole marks, so what is held starts at a character or a mark.
  std::string_view rest = held_;
  const auto may_follow = [&](std::string_view stop) {
    return stop.size() > rest.size() && stop.starts_with(rest);
  };
  while (!rest.empty() && std::ranges::none_of(stop_strings_, may_follow)) rest.remove_prefix(1);
  return Release(held_.size() - rest.size());
}

std::string OutputDecoder::PushStopToken(int32_t id) {
  kept_.special_tokens = kept_.special_tokens && kept_.stop;
  return Push(id);
}

std::string OutputDecoder::Finish() {
  if (stopped_) return "";
  joiner_.Flush(held_);
  if (before_first_text_) before_first_text_ = !StripStartBehindMarks(*texts_, held_);
  CutAtStop("");
  return Release(held_.size());
}

std::string_view OutputDecoder::stop_string() const {
  return stopped_ ? stop_strings_[found_stop_ % given_stops_] : std::string_view();
}

std::string_view OutputDecoder::DroppedSpelling(int32_t id, bool is_stop_token) const {
  const TokenText* token = texts_->Find(id);
  const bool is_kept = kept_.special_tokens && (!is_stop_token || kept_.stop);
  return token != nullptr && token->is_special && !is_kept ? token->bytes : std::string_view();
}

size_t OutputDecoder::SettleHeldBytes() {
  joiner_.Flush(held_);
  return held_.size() - std::ranges::count_if(held_, IsMarkByte);
}

bool OutputDecoder::HoldSpecial(int32_t id, const TokenText& token) {
  std::string_view spelling = token.bytes;
  if (token.is_respelled) spelling = absl::StripLeadingAsciiWhitespace(spelling);
  const auto spells = [&](std::string_view stop) { return absl::StrContains(stop, spelling); };
  if (spelling.empty() || std::ranges::none_of(stop_strings_, spells)) return false;
  stop_strings_.resize(2 * given_stops_);
  const std::string mark = MarkOf(id);
  for (size_t i = 0; i < given_stops_; ++i) {
    std::string& marked = stop_strings_[given_stops_ + i];
    if (marked.empty()) marked = stop_strings_[i];
    absl::StrReplaceAll({{spelling, mark}}, &marked);
  }
  joiner_.Flush(held_);
  held_ += mark;
  return true;
}

std::string OutputDecoder::Release(size_t bytes) {
  std::string text = held_.substr(0, bytes);
  held_.erase(0, bytes);
  std::erase_if(text, IsMarkByte);
  return text;
}

void OutputDecoder::CutAtStop(std::string_view tentative) {
  if (tokens_ <= unstoppable_tokens_) return;
  std::string text = held_;
  text += tentative;
  // The leading space may be a fallback byte, which the joiner still keeps.
  if (before_first_text_) StripStartBehindMarks(*texts_, text);
  // The start and the size of the earliest match, and there of the shortest.
  std::pair<size_t, size_t> first(std::string::npos, 0);
  for (size_t i = 0; i < stop_strings_.size(); ++i) {
    const std::pair match(text.find(stop_strings_[i]), stop_strings_[i].size());
    if (match < first) found_stop_ = i;
    first = std::min(first, match);
  }
  if (first.first == std::string::npos) return;
  held_ = text.substr(0, first.first + (kept_.stop ? first.second : 0));
  stopped_ = true;
}

}  // namespace loraplex
