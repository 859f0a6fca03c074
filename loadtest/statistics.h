#ifndef LORAPLEX_LOADTEST_STATISTICS_H_
#define LORAPLEX_LOADTEST_STATISTICS_H_

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "loadtest/load_target.h"
#include "loadtest/workload.h"

namespace loraplex {

inline constexpr std::array kCurvePercents = {1,  5,  10, 15, 20, 25, 30, 35, 40, 45, 50,
                                              55, 60, 65, 70, 75, 80, 85, 90, 95, 98, 99};

// A summary of samples. Percentiles interpolate between neighbouring samples, as NumPy's do. If
// there are no samples, every member is zero.
struct Distribution {
  int64_t count = 0;
  double mean = 0;
  double min = 0;
  double p50 = 0;
  double p90 = 0;
  double p95 = 0;
  double p99 = 0;
  double max = 0;
  std::array<double, kCurvePercents.size()> curve{};
};

Distribution Summarize(std::vector<double> samples);

struct AdapterFigures {
  // The adapter's id, which is empty for the base model.
  std::string adapter;
  int64_t requests = 0;
  int64_t failed = 0;
  int64_t good = 0;
  int64_t output_tokens = 0;
  Distribution first_token_ms;
  Distribution token_ms;
};

struct ErrorFigures {
  int64_t count = 0;
  std::string first_message;
};

// One interval of a run's timeline, in which the repeats are laid end to end.
struct Moment {
  // The time at the middle of the interval.
  double seconds = 0;
  double output_tokens_per_second = 0;
  // The mean number of requests that were due and had not yet ended.
  double open_requests = 0;
};

// The figures of a run. Token counts and latencies cover only the requests that did not fail. A
// request is good if it also met the workload's Limits.
struct Figures {
  double seconds = 0;
  int64_t requests = 0;
  int64_t failed = 0;
  // The refused requests are among the failed ones.
  int64_t refused = 0;
  int64_t good = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
  int64_t good_output_tokens = 0;
  // This has a sample for each repeat: its output tokens divided by its wall time, prefill
  // included.
  Distribution output_tokens_per_second;
  Distribution first_token_ms;
  // This has a sample for each pair of consecutive tokens.
  Distribution between_tokens_ms;
  // This has a sample for each request with several tokens: the mean time between its tokens.
  Distribution token_ms;
  Distribution request_ms;
  // The delay from when a request was due until it was sent.
  Distribution send_lag_ms;
  std::map<std::string, ErrorFigures> errors;
  // The adapters with the most requests come first.
  std::vector<AdapterFigures> adapters;
  std::vector<Moment> timeline;

  double good_share() const { return static_cast<double>(good) / requests; }
  bool Meets(const Limits& limits) const { return good_share() >= limits.attainment; }
  double PerSecond(int64_t count) const { return seconds > 0 ? count / seconds : 0; }
};

// What the client knows of a request at the time it sends it.
struct Departure {
  std::string adapter;
  int output_tokens = 0;
  double due = 0;
  double sent = 0;
};

// Gathers the outcomes of one or more repeats into Figures. Call Add() for each request between
// BeginRepeat() and EndRepeat(), and call Finish() after the last repeat.
class Tally {
 public:
  explicit Tally(const Limits& limits) : limits_(limits) {}

  void BeginRepeat(double now);
  // An outcome without an error must have at least one token.
  void Add(const Departure& departure, const Outcome& outcome);
  void EndRepeat(double now);

  Figures Finish() &&;

 private:
  static constexpr size_t kBuckets = 48;

  struct AdapterSamples {
    AdapterFigures figures;
    std::vector<double> first_token_ms;
    std::vector<double> token_ms;
  };

  struct Bucket {
    double tokens = 0;
    double open_seconds = 0;
  };

  void AddToTimeline(const Departure& departure, const Outcome& outcome);

  Limits limits_;
  Figures figures_;
  double repeat_began_ = 0;
  int64_t tokens_before_repeat_ = 0;
  std::vector<double> output_tokens_per_second_;
  std::vector<double> between_tokens_ms_;
  std::vector<double> request_ms_;
  std::vector<double> send_lag_ms_;
  std::map<std::string, AdapterSamples> adapters_;
  // The width of a bucket, which doubles whenever the run outgrows the buckets.
  double bucket_seconds_ = 1.0 / 64;
  std::array<Bucket, kBuckets> buckets_;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_STATISTICS_H_
