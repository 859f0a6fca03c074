#ifndef LORAPLEX_LOADTEST_BENCHMARK_H_
#define LORAPLEX_LOADTEST_BENCHMARK_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loadtest/load_target.h"
#include "loadtest/statistics.h"
#include "loadtest/workload.h"

namespace loraplex {

// One of several tenants that load a server at the same time.
struct TenantLoad {
  std::string name;
  // The key of the tenant's requests. If it is empty, they carry the target's own.
  std::string api_key;
  Workload workload;
};

// One tenant's part of a measurement. Its rates are over the wall time of the whole run, so those
// of all tenants add up to the total.
struct TenantFigures {
  std::string name;
  Workload workload;
  Figures figures;
};

// What was measured at one level of load, over all its repeats.
struct Measurement {
  // The rate at which requests were offered, per second, if the workload has a rate.
  std::optional<double> rate;
  Figures figures;
  // How many of these events the server had during the timed repeats, if it reports them.
  std::optional<int64_t> preemptions;
  std::optional<int64_t> adapter_loads;
  // The cores that the load tester itself used: its CPU time divided by the wall time.
  double client_cores = 0;
  // If the run had tenants, `figures` is the total of these.
  std::vector<TenantFigures> tenants;
};

struct BenchmarkResult {
  // If the run had tenants, this is the first one's, and only its limits, repeats and seed describe
  // the whole run.
  Workload workload;
  // What the server said of itself at the end of the run.
  ServerFacts server;
  // The main result. In a sweep, it is that of the highest rate that met the limits, or that of the
  // lowest rate tried if none did.
  Measurement measured;
  // Every measurement of a sweep, in order of rising rate.
  std::vector<Measurement> sweep;
};

struct Progress {
  std::string_view stage;
  // How much of this stage is done, from 0 to 1.
  double share = 0;
  int64_t answered = 0;
  int64_t failed = 0;
  int64_t open = 0;
};

// Checks the workload, warms the server up, and then times the repeats or runs the sweep. A request
// that fails, or whose answer is too short, fails the whole run unless the workload has
// `keep_going`. In the warm-up it fails the run regardless. After a failed run, `target` may still
// have open requests. `on_progress` is called a few times a second.
absl::StatusOr<BenchmarkResult> RunBenchmark(
    const Workload& workload, LoadTarget& target,
    const std::function<void(const Progress&)>& on_progress = nullptr);

// Does the same for one or more tenants with distinct names. They start each repeat together, and
// it ends when all have their answers. Their workloads must agree in `repeats`, `warm_up` and
// `limits`, and none may be a sweep. Either all have keys or none has. A refusal never fails such a
// run, not even in the warm-up.
absl::StatusOr<BenchmarkResult> RunTenants(
    std::span<const TenantLoad> tenants, LoadTarget& target,
    const std::function<void(const Progress&)>& on_progress = nullptr);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_BENCHMARK_H_
