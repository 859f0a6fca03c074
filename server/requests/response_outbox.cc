#include "server/requests/response_outbox.h"

#include <string>
#include <utility>

namespace loraplex {
namespace {

// Well under the 4 MiB that gRPC clients accept by default.
constexpr size_t kFullMessageBytes = 1 << 20;

}  // namespace

void AppendOutput(const v1::Output& news, v1::Output& whole) {
  // MergeFrom() appends to lists but replaces strings.
  std::string text = std::move(*whole.mutable_text());
  text += news.text();
  std::string reasoning = std::move(*whole.mutable_reasoning());
  reasoning += news.reasoning();
  whole.MergeFrom(news);
  whole.set_text(std::move(text));
  whole.set_reasoning(std::move(reasoning));
}

void ResponseOutbox::Add(v1::Output output) {
  if (messages_.empty() || bytes_ >= kFullMessageBytes) StartMessage();
  bytes_ += output.ByteSizeLong();
  v1::GenerateStreamResponse& message = messages_.back();
  const auto [place, is_new] = places_.try_emplace(output.index(), message.outputs_size());
  if (is_new) {
    *message.add_outputs() = std::move(output);
  } else {
    AppendOutput(output, *message.mutable_outputs(place->second));
  }
}

v1::GenerateStreamResponse ResponseOutbox::Take() {
  v1::GenerateStreamResponse message = std::move(messages_.front());
  messages_.pop_front();
  return message;
}

void ResponseOutbox::StartMessage() {
  messages_.emplace_back();
  places_.clear();
  bytes_ = 0;
}

}  // namespace loraplex
