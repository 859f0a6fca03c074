#include "server/http/block_writer.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace loraplex {

std::string BlockWriter::Add(const v1::GenerateStreamResponse& message) {
  for (const v1::Output& output : message.outputs()) {
    if (!std::exchange(started_, true) && completion_.stream) OnStart();
    Write({Kind::kReasoning}, output.reasoning());
    Write({Kind::kText}, output.text());
    for (const v1::ToolCall& call : output.tool_calls()) {
      Write({.kind = Kind::kCall, .call_id = call.id(), .name = call.name()}, call.arguments());
    }
    if (output.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) ending_ = output;
  }
  return std::exchange(events_, {});
}

std::string BlockWriter::LastEvents(const absl::Status& outcome) {
  if (outcome.ok()) {
    if (!blocks_.empty()) OnClose(blocks_.back());
    OnEnd();
  } else {
    OnError(InJsonTerms(outcome, completion_));
  }
  return std::exchange(events_, {});
}

void BlockWriter::Send(std::string_view type, OrderedJson members) {
  OrderedJson event = {{"type", type}};
  for (const auto& [name, value] : members.items()) event[name] = std::move(value);
  absl::StrAppend(&events_, "event: ", type, "\ndata: ", DumpOrderedJson(event), "\n\n");
}

void BlockWriter::Write(Block block, std::string_view text) {
  if (text.empty()) return;
  if (blocks_.empty() || blocks_.back().kind != block.kind || block.kind == Kind::kCall) {
    if (completion_.stream && !blocks_.empty()) OnClose(blocks_.back());
    block.index = blocks_.size();
    blocks_.push_back(std::move(block));
    if (completion_.stream) OnOpen(blocks_.back());
  }
  blocks_.back().text += text;
  if (completion_.stream) OnText(blocks_.back(), text);
}

}  // namespace loraplex
