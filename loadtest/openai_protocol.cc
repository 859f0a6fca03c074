#include "loadtest/openai_protocol.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/json_file.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "loadtest/json_access.h"
#include "loadtest/lengths.h"

namespace loraplex {
namespace {

using nlohmann::json;

constexpr size_t kMaxEventBytes = size_t{1} << 20;

absl::Status FillIn(const std::string& adapter, json& value) {
  if (value.is_structured()) {
    for (json& member : value) RETURN_IF_ERROR(FillIn(adapter, member));
  } else if (value == "{adapter}") {
    value = adapter;
  } else if (value == "{index}") {
    int64_t index = 0;
    if (!absl::SimpleAtoi(adapter.substr(adapter.find_last_not_of("0123456789") + 1), &index)) {
      return Invalid("--adapter_body has {index}, but ", InQuotes(adapter), " ends in no number");
    }
    value = index;
  }
  return absl::OkStatus();
}

// For what was checked before, or is only read: nothing here recurses over an answer.
json Parse(std::string_view text) { return json::parse(text, nullptr, /*allow_exceptions=*/false); }

int CountOf(const json& value) {
  return static_cast<int>(std::clamp<double>(Number(value).value_or(0), 0, INT32_MAX));
}

bool HasContent(const json& choice) {
  const json& delta = Member(choice, "delta");
  return !Text(Member(choice, "text")).empty() || !Text(Member(delta, "content")).empty() ||
         !Text(Member(delta, "reasoning_content")).empty() ||
         !Text(Member(delta, "reasoning")).empty() || !Member(delta, "tool_calls").empty();
}

}  // namespace

absl::Status CheckBodyOptions(const BodyOptions& options) {
  const auto check = [](std::string_view flag, std::string_view text) {
    return text.empty() ? absl::OkStatus() : WithContext(ParseJsonObject(text).status(), flag);
  };
  RETURN_IF_ERROR(check("--extra_body", options.extra_body));
  return check("--adapter_body", options.adapter_body);
}

absl::StatusOr<Body> RequestBody(const BodyOptions& options, const Request& request) {
  json body = {{"model", request.adapter.empty() ? options.model : request.adapter},
               {"max_tokens", request.output_tokens},
               {"temperature", 0},
               {"ignore_eos", true},
               {"stream", true},
               {"stream_options", {{"include_usage", true}}}};
  if (!request.messages.empty()) {
    body["messages"] = Parse(request.messages);
  } else if (!request.text.empty()) {
    body["prompt"] = request.text;
  } else {
    body["prompt"] = request.token_ids;
  }
  if (!options.extra_body.empty()) body.merge_patch(Parse(options.extra_body));
  if (!options.adapter_body.empty() && !request.adapter.empty()) {
    json patch = Parse(options.adapter_body);
    RETURN_IF_ERROR(FillIn(request.adapter, patch));
    body.merge_patch(patch);
  }
  if (!request.extra_body.empty()) body.merge_patch(Parse(request.extra_body));
  return Body{.json = body.dump(-1, ' ', false, json::error_handler_t::replace),
              .ignores_eos = Member(body, "ignore_eos") == true};
}

absl::StatusOr<ServerFacts> FactsFromModelList(std::string_view list, std::string_view model) {
  const json document = Parse(list);
  for (const json& entry : Elements(Member(document, "data"))) {
    const std::string_view id = Text(Member(entry, "id"));
    if (model.empty() ? id.empty() || !Member(entry, "parent").is_null() : id != model) continue;
    // Neither size is OpenAI's: llama.cpp tells the first, and vLLM the second.
    return ServerFacts{.model = std::string(id),
                       .vocab_size = CountOf(Member(Member(entry, "meta"), "n_vocab")),
                       .max_context_tokens = CountOf(Member(entry, "max_model_len"))};
  }
  if (model.empty()) return Invalid("it lists no base model; name one with --model");
  return ServerFacts{.model = std::string(model)};
}

std::string ErrorMessage(std::string_view body) {
  const json document = Parse(body);
  const json& error = Member(document, "error");
  for (const json* message : {&Member(error, "message"), &error, &Member(document, "message")}) {
    if (message->is_string()) return Printable(Text(*message));
  }
  return Printable(absl::StripAsciiWhitespace(body));
}

absl::Status StreamReader::Read(std::string_view bytes, double now) {
  while (true) {
    const size_t end = bytes.find('\n');
    line_ += bytes.substr(0, end);
    if (line_.size() + data_.size() > kMaxEventBytes) return Invalid("an event is over 1 MiB");
    if (end == std::string_view::npos) return absl::OkStatus();
    bytes.remove_prefix(end + 1);
    RETURN_IF_ERROR(ReadLine(absl::StripSuffix(line_, "\r"), now));
    line_.clear();
  }
}

absl::Status StreamReader::ReadLine(std::string_view line, double now) {
  if (line.empty() && !data_.empty()) {
    RETURN_IF_ERROR(ReadEvent(absl::StripAsciiWhitespace(data_), now));
    data_.clear();
  } else if (absl::ConsumePrefix(&line, "data:")) {
    absl::StrAppend(&data_, line, "\n");
  }
  return absl::OkStatus();
}

absl::Status StreamReader::ReadEvent(std::string_view data, double now) {
  if (data.empty() || data == "[DONE]") return absl::OkStatus();
  const json event = Parse(data);
  if (!event.is_object()) return Invalid("an event is no JSON object: ", Printable(data));
  if (!Member(event, "error").is_null()) return absl::UnknownError(ErrorMessage(data));

  for (const json& choice : Elements(Member(event, "choices"))) {
    const bool last = !Member(choice, "finish_reason").is_null();
    if (last) finished_ = now;
    // A token may have no text. The chunks that only open or close an answer are no tokens.
    if (!HasContent(choice)) {
      if (last || !Member(Member(choice, "delta"), "role").is_null()) continue;
      if (leading_empty_ == chunks_.size()) ++leading_empty_;
    }
    if (std::ssize(chunks_) == 2 * kMaxWorkloadCount) return Invalid("the answer does not end");
    chunks_.push_back(now);
  }
  const json& usage = Member(event, "usage");
  if (const json& count = Member(usage, "completion_tokens"); count.is_number()) {
    output_tokens_ = CountOf(count);
    if (*output_tokens_ > kMaxWorkloadCount) return Invalid("usage claims ", Excerpt(count));
    prompt_tokens_ = CountOf(Member(usage, "prompt_tokens"));
    cached_tokens_ = CountOf(Member(Member(usage, "prompt_tokens_details"), "cached_tokens"));
  }
  return absl::OkStatus();
}

absl::Status StreamReader::Finish(double now, Outcome& outcome) {
  RETURN_IF_ERROR(Read("\n\n", now));
  if (!finished_) return Invalid("the stream ended without a finish_reason");
  if (!output_tokens_) return Invalid("the stream has no usage, in spite of include_usage");
  const size_t tokens = *output_tokens_;
  if (chunks_.size() > tokens) {
    // Some chunks were no tokens: first the empty ones at the start, then any but the two ends.
    chunks_.erase(chunks_.begin(),
                  chunks_.begin() + std::min(leading_empty_, chunks_.size() - tokens));
    if (tokens > 1) chunks_[tokens - 1] = chunks_.back();
  }
  chunks_.resize(tokens, chunks_.empty() ? *finished_ : std::max(*finished_, chunks_.back()));
  outcome.tokens = std::move(chunks_);
  outcome.prompt_tokens = prompt_tokens_;
  outcome.cached_tokens = cached_tokens_;
  return absl::OkStatus();
}

}  // namespace loraplex
