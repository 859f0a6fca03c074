#include "loadtest/trace.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "common/whole_file.h"

namespace loraplex {
namespace {

using nlohmann::json;

constexpr int64_t kMaxTraceBytes = int64_t{1} << 30;
constexpr size_t kMaxLineBytes = size_t{16} << 20;
constexpr size_t kMaxNamedLines = 5;

struct Field {
  const char* name = "";
  // Null if there is none.
  const json* value = nullptr;

  absl::Status MustBe(std::string_view what) const {
    return Invalid(name, " must be ", what, ", not ", Excerpt(*value));
  }
};

// The first of `names` that `line` or its request body has. Tables write null for what is missing.
Field Find(const json& line, std::initializer_list<const char*> names) {
  const auto body = line.find("body");
  for (const char* name : names) {
    for (const json* object : {&line, body == line.end() ? &line : &*body}) {
      const auto found = object->find(name);
      if (found != object->end() && !found->is_null()) return {name, &*found};
    }
  }
  return {};
}

// A column with gaps is saved as floats, so 128.0 counts.
bool IsWhole(const json& value, double least, double most) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= least && number <= most && number == std::floor(number);
}

absl::StatusOr<int> CountOrZero(const Field& field) {
  if (!field.value) return 0;
  if (IsWhole(*field.value, 1, kMaxWorkloadCount)) return field.value->get<int>();
  return field.MustBe(absl::StrCat("a whole number from 1 to ", kMaxWorkloadCount));
}

absl::Status ReadPrompt(const json& line, Request& request) {
  const Field field = Find(line, {"messages", "prompt", "token_ids", "text"});
  if (!field.value) return absl::OkStatus();
  const json& value = *field.value;
  if (std::string_view(field.name) == "messages") {
    const auto has_role = [](const json& message) { return message.contains("role"); };
    if (!value.is_array() || value.empty() || !std::all_of(value.begin(), value.end(), has_role)) {
      return field.MustBe("a list of objects with a role");
    }
    request.messages = value.dump();
    return absl::OkStatus();
  }
  const auto is_id = [](const json& id) { return IsWhole(id, 0, INT32_MAX); };
  if (value.is_string()) {
    request.text = value.get<std::string>();
  } else if (value.is_array() && std::all_of(value.begin(), value.end(), is_id)) {
    for (const json& id : value) request.token_ids.push_back(id.get<int32_t>());
  }
  if (request.text.empty() && request.token_ids.empty()) return field.MustBe("text or token ids");
  return absl::OkStatus();
}

absl::StatusOr<double> Seconds(const Field& field) {
  if (field.value->is_number()) return field.value->get<double>();
  if (field.value->is_string()) {
    for (const char* format : {"%Y-%m-%d%ET%H:%M:%E*S%Ez", "%Y-%m-%d%ET%H:%M:%E*S",
                               "%Y-%m-%d %H:%M:%E*S%Ez", "%Y-%m-%d %H:%M:%E*S"}) {
      absl::Time time;
      if (!absl::ParseTime(format, field.value->get<std::string>(), &time, nullptr)) continue;
      const double seconds = absl::ToDoubleSeconds(time - absl::UnixEpoch());
      if (std::isfinite(seconds)) return seconds;
    }
  }
  return field.MustBe("a number of seconds, or a date and time such as 2026-03-01T12:00:00.5Z");
}

// `timed` is set by the first good line, and the others must agree.
absl::StatusOr<TraceEntry> ParseLine(std::string_view text, std::optional<bool>& timed) {
  if (text.size() > kMaxLineBytes) return Invalid("longer than 16 MiB");
  ASSIGN_OR_RETURN(const json line, ParseJsonObject(text));
  TraceEntry entry;
  Request& request = entry.request;
  RETURN_IF_ERROR(ReadPrompt(line, request));
  if (request.text.empty() && request.token_ids.empty() && request.messages.empty()) {
    ASSIGN_OR_RETURN(entry.prompt_tokens,
                     CountOrZero(Find(line, {"prompt_tokens", "input_tokens", "input_length"})));
    if (entry.prompt_tokens == 0) return Invalid("has no prompt, messages or prompt_tokens");
  }
  ASSIGN_OR_RETURN(request.output_tokens,
                   CountOrZero(Find(line, {"output_tokens", "completion_tokens", "output_length",
                                           "max_completion_tokens", "max_tokens"})));
  if (const Field field = Find(line, {"adapter", "adapter_id", "model"}); field.value) {
    if (!field.value->is_string()) return field.MustBe("text");
    request.adapter = field.value->get<std::string>();
  }
  if (const Field field = Find(line, {"extra_body"}); field.value) {
    if (!field.value->is_object()) return field.MustBe("an object");
    request.extra_body = field.value->dump();
  }
  const Field time = Find(line, {"timestamp", "time", "arrival_time"});
  if (time.value) {
    ASSIGN_OR_RETURN(entry.time, Seconds(time));
  }
  if (!timed) timed = time.value != nullptr;
  if (*timed != (time.value != nullptr)) {
    return Invalid(*timed ? "has no timestamp" : "has a timestamp", ", unlike the lines before it");
  }
  return entry;
}

}  // namespace

absl::StatusOr<Trace> ParseTrace(std::string_view text) {
  Trace trace;
  std::optional<bool> timed;
  std::vector<std::string> complaints;
  int64_t number = 0;
  for (std::string_view line : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    ++number;
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    absl::StatusOr<TraceEntry> entry = ParseLine(line, timed);
    if (entry.ok()) {
      trace.entries.push_back(*std::move(entry));
    } else if (complaints.size() < kMaxNamedLines) {
      complaints.push_back(absl::StrCat("line ", number, ": ", entry.status().message()));
    } else {
      complaints.emplace_back("and more");
      break;
    }
    if (std::ssize(trace.entries) > kMaxWorkloadCount) {
      return Invalid("has more than ", kMaxWorkloadCount, " requests");
    }
  }
  if (!complaints.empty()) return Invalid(absl::StrJoin(complaints, "; "));
  if (trace.entries.empty()) return Invalid("has no requests");

  // A log is written in the order in which requests end.
  trace.timed = *timed;
  std::ranges::stable_sort(trace.entries, {}, &TraceEntry::time);
  const double first = trace.entries.front().time;
  for (TraceEntry& entry : trace.entries) entry.time -= first;
  return trace;
}

absl::StatusOr<Trace> ReadTrace(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, kMaxTraceBytes));
  absl::StatusOr<Trace> trace = ParseTrace(text);
  RETURN_IF_ERROR(WithContext(trace.status(), path.filename().string()));
  trace->name = path.filename();
  return trace;
}

}  // namespace loraplex
