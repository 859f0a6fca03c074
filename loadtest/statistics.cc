#include "loadtest/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

namespace loraplex {

Distribution Summarize(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const auto percentile = [&samples](int percent) {
    const double place = percent / 100.0 * (samples.size() - 1);
    const auto below = static_cast<size_t>(place);
    const size_t above = std::min(below + 1, samples.size() - 1);
    return std::lerp(samples[below], samples[above], place - below);
  };
  Distribution values{
      .count = std::ssize(samples),
      .mean = std::accumulate(samples.begin(), samples.end(), 0.0) / samples.size(),
      .min = samples.front(),
      .p50 = percentile(50),
      .p90 = percentile(90),
      .p95 = percentile(95),
      .p99 = percentile(99),
      .max = samples.back(),
  };
  std::ranges::transform(kCurvePercents, values.curve.begin(), percentile);
  return values;
}

void Tally::BeginRepeat(double now) {
  repeat_began_ = now;
  tokens_before_repeat_ = figures_.output_tokens;
}

void Tally::Add(const Departure& departure, const Outcome& outcome) {
  AdapterSamples& adapter = adapters_[departure.adapter];
  ++figures_.requests;
  ++adapter.figures.requests;
  send_lag_ms_.push_back(1000 * (departure.sent - departure.due));
  AddToTimeline(departure, outcome);
  if (!outcome.error.ok()) {
    ++figures_.failed;
    if (outcome.refused) ++figures_.refused;
    ++adapter.figures.failed;
    ErrorFigures& error = figures_.errors[outcome.error_kind];
    if (error.count++ == 0) error.first_message = outcome.error.message();
    return;
  }

  const std::vector<double>& times = outcome.tokens;
  const int64_t tokens = std::ssize(times);
  figures_.prompt_tokens += outcome.prompt_tokens;
  figures_.cached_tokens += outcome.cached_tokens;
  figures_.output_tokens += tokens;
  adapter.figures.output_tokens += tokens;
  for (int64_t token = 1; token < tokens; ++token) {
    between_tokens_ms_.push_back(1000 * (times[token] - times[token - 1]));
  }

  bool good = true;
  const auto sample = [&good](double seconds, std::optional<double> limit,
                              std::vector<double>& samples) {
    samples.push_back(1000 * seconds);
    if (limit && samples.back() > *limit) good = false;
  };
  sample(times.front() - departure.due, limits_.first_token_ms, adapter.first_token_ms);
  sample(outcome.ended - departure.due, limits_.request_ms, request_ms_);
  if (tokens > 1) {
    sample((times.back() - times.front()) / (tokens - 1), limits_.token_ms, adapter.token_ms);
  }
  if (!good) return;
  ++figures_.good;
  ++adapter.figures.good;
  figures_.good_output_tokens += tokens;
}

void Tally::EndRepeat(double now) {
  const double seconds = now - repeat_began_;
  figures_.seconds += seconds;
  const int64_t tokens = figures_.output_tokens - tokens_before_repeat_;
  output_tokens_per_second_.push_back(seconds > 0 ? tokens / seconds : 0);
}

void Tally::AddToTimeline(const Departure& departure, const Outcome& outcome) {
  const double origin = repeat_began_ - figures_.seconds;
  const double from = departure.due - origin;
  const double to = outcome.ended - origin;
  while (to >= kBuckets * bucket_seconds_) {
    std::array<Bucket, kBuckets> merged;
    for (size_t i = 0; i < kBuckets; ++i) {
      merged[i / 2].tokens += buckets_[i].tokens;
      merged[i / 2].open_seconds += buckets_[i].open_seconds;
    }
    buckets_ = merged;
    bucket_seconds_ *= 2;
  }
  const auto bucket_of = [this](double time) {
    return static_cast<size_t>(std::clamp<double>(time / bucket_seconds_, 0, kBuckets - 1));
  };
  for (size_t i = bucket_of(from); i <= bucket_of(to); ++i) {
    buckets_[i].open_seconds +=
        std::min(to, (i + 1) * bucket_seconds_) - std::max(from, i * bucket_seconds_);
  }
  if (!outcome.error.ok()) return;
  for (const double time : outcome.tokens) ++buckets_[bucket_of(time - origin)].tokens;
}

Figures Tally::Finish() && {
  std::vector<double> first_token_ms;
  std::vector<double> token_ms;
  for (auto& [name, samples] : adapters_) {
    first_token_ms.insert(first_token_ms.end(), samples.first_token_ms.begin(),
                          samples.first_token_ms.end());
    token_ms.insert(token_ms.end(), samples.token_ms.begin(), samples.token_ms.end());
    AdapterFigures& adapter = figures_.adapters.emplace_back(samples.figures);
    adapter.adapter = name;
    adapter.first_token_ms = Summarize(std::move(samples.first_token_ms));
    adapter.token_ms = Summarize(std::move(samples.token_ms));
  }
  // Among equals, "a-2" comes before "a-10".
  std::ranges::stable_sort(figures_.adapters, {}, [](const AdapterFigures& adapter) {
    return std::pair(-adapter.requests, adapter.adapter.size());
  });
  figures_.output_tokens_per_second = Summarize(std::move(output_tokens_per_second_));
  figures_.first_token_ms = Summarize(std::move(first_token_ms));
  figures_.between_tokens_ms = Summarize(std::move(between_tokens_ms_));
  figures_.token_ms = Summarize(std::move(token_ms));
  figures_.request_ms = Summarize(std::move(request_ms_));
  figures_.send_lag_ms = Summarize(std::move(send_lag_ms_));

  for (size_t i = 0; i < kBuckets; ++i) {
    const double width = std::min(bucket_seconds_, figures_.seconds - i * bucket_seconds_);
    // The rate over a sliver at the end would be noise.
    if (width < bucket_seconds_ / 4) break;
    figures_.timeline.push_back({.seconds = i * bucket_seconds_ + width / 2,
                                 .output_tokens_per_second = buckets_[i].tokens / width,
                                 .open_requests = buckets_[i].open_seconds / width});
  }
  return std::move(figures_);
}

}  // namespace loraplex
