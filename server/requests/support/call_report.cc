#include "server/requests/support/call_report.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "server/ops/log.h"

namespace loraplex {
namespace {

constexpr size_t kMaxTracedAdapters = 16;
// The log would drop a line that its queue cannot hold.
constexpr size_t kMaxLoggedIdBytes = 64 << 10;

// Returns the first `count` of `work`, and the sum of any others as kOtherAdapters.
std::vector<AdapterWork> FirstAndRest(std::span<const AdapterWork> work, size_t count) {
  count = std::min(count, work.size());
  const std::span<const AdapterWork> first = work.first(count);
  std::vector<AdapterWork> result(first.begin(), first.end());
  if (count == work.size()) return result;
  AdapterWork rest{.adapter = kOtherAdapters};
  for (const AdapterWork& other : work.subspan(count)) {
    rest.usage += other.usage;
    rest.load.Cover(other.load);
    rest.prefill.Cover(other.prefill);
    rest.prefilling += other.prefilling;
    rest.decode.Cover(other.decode);
  }
  result.push_back(std::move(rest));
  return result;
}

void AddPromptTokens(const Usage& usage, Span& span) {
  span.numbers.emplace_back("loraplex.prompts", usage.prompts);
  span.numbers.emplace_back("gen_ai.usage.input_tokens", usage.prompt_tokens);
  span.numbers.emplace_back("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens);
}

void AddOutputTokens(const Usage& usage, Span& span) {
  span.numbers.emplace_back("gen_ai.usage.output_tokens", usage.output_tokens);
}

// A stage that the call's end cut short lasts until then.
void AddStages(const AdapterWork& work, const Period& call, std::vector<Span>& spans) {
  const auto add = [&](std::string_view name, absl::Time begin, absl::Time end) -> Span& {
    Span& span = spans.emplace_back(Span{.name = name, .begin = begin, .end = end});
    if (!work.adapter.empty()) span.texts.emplace_back("loraplex.adapter", work.adapter);
    return span;
  };
  add("queue", call.begin, std::min(work.prefill.begin, call.end));
  if (work.load.has_begun()) add("adapter_load", work.load.begin, work.load.end);
  if (work.prefill.has_begun()) {
    const absl::Time end = work.prefilling > 0 ? call.end : work.prefill.end;
    AddPromptTokens(work.usage, add("prefill", work.prefill.begin, end));
  }
  if (work.decode.has_begun()) {
    AddOutputTokens(work.usage, add("decode", work.decode.begin, work.decode.end));
  }
}

std::vector<AdapterWork> LoggedWork(std::span<const AdapterWork> work) {
  size_t count = 0;
  for (size_t bytes = 0; count < work.size() && bytes < kMaxLoggedIdBytes; ++count) {
    bytes += work[count].adapter.size();
  }
  return FirstAndRest(work, count);
}

void AddUsageFields(const Usage& usage, std::vector<LogField>& fields) {
  fields.insert(fields.end(), {{"prompt_tokens", usage.prompt_tokens},
                               {"cached_tokens", usage.cached_tokens},
                               {"output_tokens", usage.output_tokens}});
}

}  // namespace

std::string TraceCall(const CallReport& call, const TraceParent& parent, Tracer& tracer) {
  const std::string code = absl::StatusCodeToString(call.code);
  Span root{.name = call.method, .begin = call.period.begin, .end = call.period.end};
  if (call.code != absl::StatusCode::kOk) root.error = code;
  root.texts.emplace_back("loraplex.request_id", call.request_id);
  root.texts.emplace_back("loraplex.tenant", call.tenant);
  root.texts.emplace_back("loraplex.code", code);
  if (!call.reason.empty()) root.texts.emplace_back("loraplex.reason", call.reason);
  if (call.uploaded_bytes) {
    root.texts.emplace_back("loraplex.adapter", call.adapter);
    root.numbers.emplace_back("loraplex.uploaded_bytes", *call.uploaded_bytes);
  }
  std::vector<AdapterWork> work;
  std::vector<Span> stages;
  if (call.meter != nullptr) {
    AddPromptTokens(call.meter->total(), root);
    AddOutputTokens(call.meter->total(), root);
    work = FirstAndRest(call.meter->work(), kMaxTracedAdapters);
    // The call waited, but none of its prompts reached the engine.
    if (work.empty() && call.reason.empty()) work.emplace_back();
    for (const AdapterWork& one : work) AddStages(one, call.period, stages);
  }
  return tracer.Export(parent, root, stages);
}

void LogCall(const CallReport& call, std::string_view trace_id, bool is_routine) {
  const std::string code = absl::StatusCodeToString(call.code);
  const absl::Duration duration = call.period.end - call.period.begin;
  std::vector<LogField> fields = {
      {"request_id", call.request_id},
      {"method", call.method},
      {"code", code},
      {"seconds", std::round(absl::ToDoubleMilliseconds(duration)) / 1000}};
  if (call.meter != nullptr) AddUsageFields(call.meter->total(), fields);
  if (!call.adapter.empty()) fields.push_back({"adapter", call.adapter});
  if (!call.tenant.empty()) fields.push_back({"tenant", call.tenant});
  if (!call.reason.empty()) fields.push_back({"reason", call.reason});
  if (call.uploaded_bytes) fields.push_back({"uploaded_bytes", *call.uploaded_bytes});
  if (!trace_id.empty()) fields.push_back({"trace_id", trace_id});

  // Usage is listed by adapter unless the line names the only one.
  const std::string_view named = call.adapter.empty() ? kBaseModel : call.adapter;
  const auto is_named = [&](const AdapterWork& one) { return one.adapter == named; };
  std::vector<AdapterWork> work;
  LogTable usage;
  if (call.meter != nullptr && !std::ranges::all_of(call.meter->work(), is_named)) {
    work = LoggedWork(call.meter->work());
    usage.reserve(work.size());
    for (const AdapterWork& one : work) {
      std::vector<LogField>& row = usage.emplace_back();
      row.push_back({"adapter", one.adapter});
      AddUsageFields(one.usage, row);
    }
    fields.push_back({"usage", &usage});
  }
  LogWithFields(is_routine ? LogLevel::kDebug : LogLevel::kInfo, "request", fields);
}

}  // namespace loraplex
