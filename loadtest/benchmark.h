#ifndef LORAPLEX_LOADTEST_BENCHMARK_H_
#define LORAPLEX_LOADTEST_BENCHMARK_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loadtest/load_target.h"
#include "loadtest/statistics.h"
#include "loadtest/workload.h"

namespace loraplex {

struct Measurement {
  // What was offered, in requests per second.
  std::optional<double> rate;
  Figures figures;
  // During the timed repeats, if the server tells.
  std::optional<int64_t> preemptions;
  std::optional<int64_t> adapter_loads;
  // This process's CPU time over the wall time.
  double client_cores = 0;
};

struct BenchmarkResult {
  Workload workload;
  // As of the end.
  ServerFacts server;
  // In a sweep, the highest rate that met the limits, or else the lowest that was tried.
  Measurement measured;
  // By rising rate.
  std::vector<Measurement> sweep;
};

struct Progress {
  std::string_view stage;
  // Of this stage, from 0 to 1.
  double share = 0;
  int64_t answered = 0;
  int64_t failed = 0;
  int64_t open = 0;
};

// Warms the server up, then times the repeats, or sweeps. A request that fails or comes back short
// fails the run, in the warm-up even with `keep_going`; `target` may then have open requests.
// `on_progress` is called a few times a second.
absl::StatusOr<BenchmarkResult> RunBenchmark(
    const Workload& workload, LoadTarget& target,
    const std::function<void(const Progress&)>& on_progress = nullptr);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_BENCHMARK_H_
