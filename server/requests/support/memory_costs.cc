#include "server/requests/support/memory_costs.h"

#include <algorithm>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"

namespace loraplex {
namespace {

using google::protobuf::FieldDescriptor;

constexpr int64_t kTokenBytes = 48;
constexpr int64_t kTopListBytes = 128;
// Text is copied, and JSON may escape it.
constexpr int64_t kTextCopies = 4;
// A tool call has an id, and keys around its parts.
constexpr int64_t kCallTextBytes = 128;

// Of a token that is scored or sampled, with `logprobs` numbers for it and `top` candidates.
int64_t TokenBytes(int64_t logprobs, int64_t top, const GenerateOptions& options) {
  return kTokenBytes + (logprobs + top) * options.logprob_bytes + (top > 0 ? kTopListBytes : 0);
}

}  // namespace

// No message of the API holds itself, so the recursion is shallow.
int64_t ParsedMessageBytes(std::string_view wire, const google::protobuf::Descriptor& type) {
  enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
  constexpr int64_t kMessageBytes = 192;
  constexpr int64_t kFieldBytes = 64;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(wire.data()),
                                               static_cast<int>(wire.size()));
  int64_t bytes = kMessageBytes;
  for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag()) {
    bytes += kFieldBytes;
    const uint32_t wire_type = tag & 7;
    uint64_t value = 0;
    if ((wire_type == kVarint || wire_type == kDelimited) && !input.ReadVarint64(&value)) break;
    if (wire_type == kFixed64 && !input.Skip(8)) break;
    if (wire_type == kFixed32 && !input.Skip(4)) break;
    if (wire_type != kDelimited) continue;
    const std::string_view content = wire.substr(input.CurrentPosition(), value);
    input.Skip(static_cast<int>(content.size()));
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    if (field != nullptr && field->message_type() != nullptr) {
      bytes += ParsedMessageBytes(content, *field->message_type());
    } else {
      bytes += std::ssize(content) * (field != nullptr && field->is_packable() ? 4 : 1);
    }
  }
  return bytes;
}

int64_t ParsedJsonBytes(std::string_view text) {
  int64_t bytes = 2 * std::ssize(text);
  for (const char c : text) {
    if (c == ',') bytes += 48;
    if (c == '[' || c == '{' || c == ':' || c == '"') bytes += 64;
  }
  return bytes;
}

int64_t PromptBytes(const SequenceRequest& sequence) {
  // Its ids are copied for the engine and for the front, and may be echoed.
  return 2048 + 32 * std::ssize(sequence.prompt);
}

int64_t OutputBytes(const v1::Output& output, const GenerateOptions& options) {
  int64_t logprobs = output.logprobs_size() + output.prompt_logprobs_size();
  for (const v1::TopLogprobs& top : output.top_logprobs()) logprobs += top.logprobs_size();
  for (const v1::TopLogprobs& top : output.prompt_top_logprobs()) logprobs += top.logprobs_size();
  int64_t text = std::ssize(output.text()) + std::ssize(output.reasoning());
  for (const v1::ToolCall& call : output.tool_calls()) {
    text += kCallTextBytes + std::ssize(call.name()) + std::ssize(call.arguments());
  }
  return (output.token_ids_size() + output.prompt_logprobs_size()) * kTokenBytes +
         (output.top_logprobs_size() + output.prompt_top_logprobs_size()) * kTopListBytes +
         logprobs * options.logprob_bytes + text * kTextCopies;
}

int64_t FirstOutputsBytes(const SequenceRequest& sequence, const GenerateOptions& options) {
  constexpr int32_t kFirstTokens = 256;
  constexpr int64_t kTextBytesPerToken = 8;
  const int64_t scored = sequence.prompt_logprobs ? std::ssize(sequence.prompt) : 0;
  return scored * TokenBytes(1, sequence.prompt_top_logprobs, options) +
         std::min(sequence.max_tokens, kFirstTokens) *
             (TokenBytes(sequence.logprobs, sequence.top_logprobs, options) +
              kTextBytesPerToken * kTextCopies);
}

}  // namespace loraplex
