#ifndef LORAPLEX_BENCH_BENCHMARK_H_
#define LORAPLEX_BENCH_BENCHMARK_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/load_target.h"
#include "bench/workload.h"

namespace loraplex {

// Percentiles interpolate between neighbours, as NumPy's do. With no samples, all is zero.
struct Distribution {
  int64_t count = 0;
  double mean = 0;
  double min = 0;
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
  double max = 0;
};

Distribution Summarize(std::vector<double> samples);

struct BenchmarkResult {
  Workload workload;
  // As of the end.
  ServerFacts server;
  // During the timed repeats.
  int64_t preemptions = 0;
  int64_t adapter_loads = 0;
  int64_t cached_tokens = 0;
  // A sample for each repeat: its output tokens over its wall time, prefill included.
  Distribution output_tokens_per_second;
  // Over the requests and tokens of all repeats.
  Distribution first_token_ms;
  Distribution between_tokens_ms;
};

// Warms the server up, then times the repeats. Fails if any request fails or comes back short.
absl::StatusOr<BenchmarkResult> RunBenchmark(const Workload& workload, LoadTarget& target);

}  // namespace loraplex

#endif  // LORAPLEX_BENCH_BENCHMARK_H_
