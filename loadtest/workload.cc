#include "loadtest/workload.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

absl::Status CheckRange(std::string_view flag, std::optional<double> value, double least,
                        int most = kMaxWorkloadCount) {
  if (!value || (*value >= least && *value <= most)) return absl::OkStatus();
  return Invalid("--", flag, " must be from ", least, " to ", most, ", not ", *value);
}

double MeanOutputTokens(const Workload& workload) {
  const double drawn = workload.output_tokens.mean();
  if (!workload.trace) return drawn;
  double sum = 0;
  for (const TraceEntry& entry : workload.trace->entries) {
    sum += entry.request.output_tokens > 0 ? entry.request.output_tokens : drawn;
  }
  return sum / workload.trace->entries.size();
}

absl::Status CheckTiming(const Workload& workload) {
  RETURN_IF_ERROR(CheckRange("rate", workload.rate, 0.001));
  RETURN_IF_ERROR(CheckRange("burstiness", workload.burstiness, 0, 10));
  RETURN_IF_ERROR(CheckRange("seconds", workload.seconds, 0.001, kMaxRepeatSeconds));
  RETURN_IF_ERROR(CheckRange("trace_speed", workload.trace_speed, 0.001, 1'000'000'000));
  if (!workload.concurrency && !workload.open_loop()) return Invalid("--concurrency is required");
  if (workload.rate && workload.seconds && *workload.rate * *workload.seconds > kMaxWorkloadCount) {
    return Invalid("a repeat may have ", kMaxWorkloadCount, " requests; lower --rate or --seconds");
  }
  if (workload.rate && RequestsPerRepeat(workload) / *workload.rate > kMaxRepeatSeconds + 1000) {
    return Invalid("a repeat may last a day; raise --rate or lower --requests");
  }
  if (!workload.trace_speed) return absl::OkStatus();
  if (!workload.trace || !workload.trace->timed || workload.rate) {
    return Invalid("--trace_speed needs a --trace with times, and neither --rate nor --sweep");
  }
  if (workload.trace->entries[RequestsPerRepeat(workload) - 1].time / *workload.trace_speed >
      kMaxRepeatSeconds) {
    return Invalid("the trace would last more than a day; if its times are in milliseconds, ",
                   "pass --trace_speed=1000");
  }
  return absl::OkStatus();
}

absl::Status CheckLimits(const Workload& workload) {
  const Limits& limits = workload.limits;
  constexpr int kDayMs = 1000 * kMaxRepeatSeconds;
  RETURN_IF_ERROR(CheckRange("max_first_token_ms", limits.first_token_ms, 0.001, kDayMs));
  RETURN_IF_ERROR(CheckRange("max_token_ms", limits.token_ms, 0.001, kDayMs));
  RETURN_IF_ERROR(CheckRange("max_request_ms", limits.request_ms, 0.001, kDayMs));
  RETURN_IF_ERROR(CheckRange("attainment", limits.attainment, 0.01, 1));
  if (!workload.sweep) return absl::OkStatus();
  if (!limits.first_token_ms && !limits.request_ms) {
    return Invalid("--sweep needs --max_first_token_ms or --max_request_ms: ",
                   "no other limit notices a growing queue");
  }
  if (!workload.rate || !workload.seconds)
    return Invalid("--sweep takes --seconds, not --requests");
  return absl::OkStatus();
}

std::string DescribeArrivals(const Workload& workload) {
  if (workload.trace_speed) {
    if (*workload.trace_speed == 1) return "at the trace's times";
    return absl::StrCat("at ", *workload.trace_speed, " times the trace's pace");
  }
  std::string gaps = absl::StrCat("burstiness ", workload.burstiness);
  if (workload.burstiness == 0) gaps = "even";
  if (workload.burstiness == 1) gaps = "Poisson";
  return absl::StrCat(workload.sweep ? "a sweep of rates" : absl::StrCat(*workload.rate, "/s"),
                      " (", gaps, ")");
}

}  // namespace

absl::StatusOr<Workload> StandardWorkload(std::string_view name) {
  const auto wave = [name](int requests, int prompt_tokens, int output_tokens) {
    return Workload{.name = std::string(name),
                    .concurrency = requests,
                    .requests = requests,
                    .prompt_tokens = Lengths(prompt_tokens),
                    .output_tokens = Lengths(output_tokens)};
  };
  if (name == "cpu-1") return wave(1, 128, 64);
  if (name == "cpu-16") return wave(16, 128, 64);
  if (name == "gpu-1") return wave(1, 512, 256);
  if (name == "gpu-64" || name == "gpu-moe") return wave(64, 512, 256);
  return Invalid("--workload must be cpu-1, cpu-16, gpu-1, gpu-64 or gpu-moe");
}

absl::Status CheckWorkload(const Workload& workload) {
  RETURN_IF_ERROR(CheckRange("concurrency", workload.concurrency, 1));
  RETURN_IF_ERROR(CheckRange("requests", workload.requests, 1));
  RETURN_IF_ERROR(CheckRange("repeats", workload.repeats, 1));
  RETURN_IF_ERROR(CheckRange("num_adapters", workload.num_adapters, 0));
  RETURN_IF_ERROR(CheckRange("vocab_size", workload.vocab_size, 1));
  RETURN_IF_ERROR(CheckRange("num_prefixes", workload.num_prefixes, 1));
  const int mean_prompt = static_cast<int>(workload.prompt_tokens.mean());
  RETURN_IF_ERROR(
      CheckRange("shared_prefix_tokens", workload.shared_prefix_tokens, 0, mean_prompt));
  if (workload.num_prefixes > 1 && workload.shared_prefix_tokens == 0) {
    return Invalid("--num_prefixes needs --shared_prefix_tokens");
  }
  if (workload.zipf &&
      !(*workload.zipf >= 0 && *workload.zipf <= 100 && workload.num_adapters > 0)) {
    return Invalid("--zipf must be from 0 to 100, and needs --num_adapters");
  }
  RETURN_IF_ERROR(CheckTiming(workload));
  RETURN_IF_ERROR(CheckLimits(workload));
  if (MeanOutputTokens(workload) * RequestsPerRepeat(workload) * workload.repeats > kMaxRunTokens) {
    return Invalid("a run may have 100 million output tokens at most; make it shorter");
  }
  return absl::OkStatus();
}

int RequestsPerRepeat(const Workload& workload) {
  if (workload.trace_speed) {
    const std::vector<TraceEntry>& entries = workload.trace->entries;
    if (!workload.seconds) return std::min<int>(workload.requests, entries.size());
    const double end = *workload.seconds * *workload.trace_speed;
    return std::ranges::lower_bound(entries, end, {}, &TraceEntry::time) - entries.begin();
  }
  if (!workload.seconds) return workload.requests;
  const double requests =
      workload.rate ? std::round(*workload.rate * *workload.seconds)
                    : std::floor(kMaxRunTokens / MeanOutputTokens(workload) / workload.repeats) - 1;
  return static_cast<int>(std::clamp<double>(requests, 1, kMaxWorkloadCount));
}

std::string DescribeLoad(const Workload& workload) {
  std::string text = workload.seconds ? absl::StrCat(*workload.seconds, " s")
                                      : absl::StrCat(RequestsPerRepeat(workload), " requests");
  if (workload.open_loop()) absl::StrAppend(&text, ", ", DescribeArrivals(workload));
  if (workload.concurrency) absl::StrAppend(&text, ", ", *workload.concurrency, " at once");
  if (workload.trace) return absl::StrCat(text, ", from ", workload.trace->name);
  absl::StrAppend(&text, ", ", workload.prompt_tokens.text(), " + ", workload.output_tokens.text(),
                  " tokens");
  if (workload.shared_prefix_tokens > 0) {
    absl::StrAppend(&text, ", ", workload.shared_prefix_tokens, " shared");
  }
  return text;
}

std::string_view Popularity(const Workload& workload) {
  if (workload.num_adapters == 0) return workload.trace ? "trace" : "base";
  if (workload.num_adapters == 1) return "one";
  if (!workload.zipf) return "distinct";
  return *workload.zipf == 0 ? "uniform" : "zipf";
}

std::string AdapterId(const Workload& workload, int64_t index) {
  if (!workload.adapter_ids.empty()) return workload.adapter_ids[index];
  return AdapterName(workload.adapter_prefix, index);
}

std::string AdapterName(std::string_view prefix, int64_t index) {
  return absl::StrCat(prefix, index);
}

}  // namespace loraplex
