#include "bench/benchmark.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/status_macros.h"

namespace loraplex {
namespace {

struct Samples {
  std::vector<double> output_tokens_per_second;
  std::vector<double> first_token_ms;
  std::vector<double> between_tokens_ms;
};

absl::Status AddRepeat(std::span<const Request> requests, std::span<const RequestTiming> timings,
                       Samples& samples) {
  double seconds = 0;
  int64_t tokens = 0;
  for (size_t index = 0; index < requests.size(); ++index) {
    const auto& [sent, arrivals] = timings[index];
    if (std::ssize(arrivals) != requests[index].output_tokens) {
      return absl::InternalError(absl::StrCat("a request for ", requests[index].output_tokens,
                                              " tokens got ", arrivals.size()));
    }
    samples.first_token_ms.push_back(1000 * (arrivals.front() - sent));
    for (size_t token = 1; token < arrivals.size(); ++token) {
      samples.between_tokens_ms.push_back(1000 * (arrivals[token] - arrivals[token - 1]));
    }
    seconds = std::max(seconds, arrivals.back());
    tokens += std::ssize(arrivals);
  }
  samples.output_tokens_per_second.push_back(tokens / seconds);
  return absl::OkStatus();
}

}  // namespace

Distribution Summarize(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const auto percentile = [&samples](double share) {
    const double place = share * (samples.size() - 1);
    const auto below = static_cast<size_t>(place);
    const size_t above = std::min(below + 1, samples.size() - 1);
    return std::lerp(samples[below], samples[above], place - below);
  };
  return {
      .count = std::ssize(samples),
      .mean = std::accumulate(samples.begin(), samples.end(), 0.0) / samples.size(),
      .min = samples.front(),
      .p50 = percentile(0.5),
      .p90 = percentile(0.9),
      .p99 = percentile(0.99),
      .max = samples.back(),
  };
}

absl::StatusOr<BenchmarkResult> RunBenchmark(const Workload& workload, LoadTarget& target) {
  RETURN_IF_ERROR(CheckWorkload(workload));
  ASSIGN_OR_RETURN(const ServerFacts cold, target.Describe());
  if (workload.prompt_tokens + workload.output_tokens > cold.max_context_tokens) {
    return Invalid(workload.prompt_tokens, " prompt and ", workload.output_tokens,
                   " output tokens exceed the server's context of ", cold.max_context_tokens);
  }
  RequestSource source(workload, cold.vocab_size);
  RETURN_IF_ERROR(target.Run(source.WarmUp(), workload.concurrency).status());
  ASSIGN_OR_RETURN(const ServerFacts before, target.Describe());

  Samples samples;
  for (int repeat = 0; repeat < workload.repeats; ++repeat) {
    const std::vector<Request> requests = source.NextRepeat();
    ASSIGN_OR_RETURN(const auto timings, target.Run(requests, workload.concurrency));
    RETURN_IF_ERROR(AddRepeat(requests, timings, samples));
  }
  ASSIGN_OR_RETURN(const ServerFacts after, target.Describe());
  return BenchmarkResult{
      .workload = workload,
      .server = after,
      .preemptions = after.preemptions - before.preemptions,
      .adapter_loads = after.adapter_loads - before.adapter_loads,
      .cached_tokens = after.cached_tokens - before.cached_tokens,
      .output_tokens_per_second = Summarize(std::move(samples.output_tokens_per_second)),
      .first_token_ms = Summarize(std::move(samples.first_token_ms)),
      .between_tokens_ms = Summarize(std::move(samples.between_tokens_ms)),
  };
}

}  // namespace loraplex
