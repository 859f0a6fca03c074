#include "server/requests/support/answer_reader.h"

#include <algorithm>
#include <string>

#include "absl/random/random.h"

namespace loraplex {
namespace {

// Mistral's chat templates refuse an id of any other form.
std::string NewCallId() {
  constexpr std::string_view kAlphabet =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  thread_local absl::BitGen random;
  std::string id(9, ' ');
  for (char& c : id) c = kAlphabet[absl::Uniform<size_t>(random, 0, kAlphabet.size())];
  return id;
}

void AddTo(v1::Output& output, AnswerParts news) {
  output.mutable_text()->append(news.text);
  output.mutable_reasoning()->append(news.reasoning);
  for (ToolCall& found : news.calls) {
    v1::ToolCall& call = *output.add_tool_calls();
    call.set_id(NewCallId());
    call.set_name(std::move(found.name));
    call.set_arguments(std::move(found.arguments));
  }
}

}  // namespace

void AnswerReader::BeforeToken(int32_t id, bool is_stop_token, OutputDecoder& decoder) {
  if (is_stop_token && !reads_stop_token_) return;
  const std::string_view spelling = decoder.DroppedSpelling(id, is_stop_token);
  // Half a character must not turn up behind the token, where it would be part of another region.
  if (!spelling.empty()) specials_.emplace_back(bytes_read_ + decoder.SettleHeldBytes(), spelling);
}

void AnswerReader::Read(std::string_view text, v1::Output& output) {
  AnswerParts news;
  const size_t end = bytes_read_ + text.size();
  for (; !specials_.empty() && specials_.front().first <= end; specials_.pop_front()) {
    size_t size = std::max(specials_.front().first, bytes_read_) - bytes_read_;
    // Held bytes may have been stripped or replaced since, and the parser needs whole characters.
    while (size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
    parser_.Push(text.substr(0, size), news);
    parser_.PushSpecial(specials_.front().second, news);
    text.remove_prefix(size);
    bytes_read_ += size;
  }
  parser_.Push(text, news);
  bytes_read_ = end;
  reasoning_tokens_ += parser_.in_reasoning();
  AddTo(output, std::move(news));
}

void AnswerReader::Finish(bool was_cut, v1::Output& output) {
  AnswerParts news;
  parser_.Finish(was_cut, news);
  AddTo(output, std::move(news));
}

}  // namespace loraplex
