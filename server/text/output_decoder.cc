#include "server/text/output_decoder.h"

#include <algorithm>
#include <utility>

namespace loraplex {

OutputDecoder::OutputDecoder(const Tokenizer& tokenizer, std::vector<std::string> stop_strings)
    : texts_(&tokenizer.texts()), stop_strings_(std::move(stop_strings)) {
  std::erase(stop_strings_, "");
}

std::string OutputDecoder::Push(int32_t id) {
  const TokenText* token = texts_->Find(id);
  if (stopped_ || token == nullptr || token->is_special) return "";
  joiner_.Append(*token, held_);
  // A newline is a fallback byte in some vocabularies, and must stop the output without delay.
  if (!stop_strings_.empty()) CutAtStop(joiner_.tentative_text());
  if (stopped_) return std::exchange(held_, "");

  // Stop strings are UTF-8, so what is held starts at a character.
  std::string_view rest = held_;
  const auto may_follow = [&](std::string_view stop) { return stop.starts_with(rest); };
  while (!rest.empty() && std::ranges::none_of(stop_strings_, may_follow)) rest.remove_prefix(1);
  std::string certain = held_.substr(0, held_.size() - rest.size());
  held_.erase(0, certain.size());
  return certain;
}

std::string OutputDecoder::Finish() {
  if (stopped_) return "";
  joiner_.Flush(held_);
  CutAtStop("");
  return std::exchange(held_, "");
}

void OutputDecoder::CutAtStop(std::string_view tentative) {
  std::string text = held_;
  text += tentative;
  size_t first = std::string::npos;
  for (const std::string& stop : stop_strings_) first = std::min(first, text.find(stop));
  if (first == std::string::npos) return;
  held_ = text.substr(0, first);
  stopped_ = true;
}

}  // namespace loraplex
