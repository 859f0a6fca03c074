// What a benchmark asks of a server.

#ifndef LORAPLEX_LOADTEST_WORKLOAD_H_
#define LORAPLEX_LOADTEST_WORKLOAD_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "loadtest/lengths.h"
#include "loadtest/load_target.h"

namespace loraplex {

inline constexpr int kMaxRepeatSeconds = 24 * 60 * 60;
// The time of each output token of a run is held in memory.
inline constexpr double kMaxRunTokens = 1e8;

struct TraceEntry {
  // What it leaves open, the workload draws: the prompt, or the answer's length.
  Request request;
  // The length of the prompt to draw, or 0.
  int prompt_tokens = 0;
  // Seconds after the first entry.
  double time = 0;
};

struct Trace {
  std::string name;
  // In the order of their times, if they have any. Never empty.
  std::vector<TraceEntry> entries;
  bool timed = false;
};

// How drawn prompts are sent: as random token ids, or as random words, plain or in a chat message.
enum class PromptForm { kIds, kText, kChat };

// A request is good if it is answered within each limit that is set.
struct Limits {
  std::optional<double> first_token_ms;
  // On the request's mean time between tokens.
  std::optional<double> token_ms;
  std::optional<double> request_ms;
  // The share of requests that must be good.
  double attainment = 0.95;

  bool any() const { return first_token_ms || token_ms || request_ms; }
};

// With `rate` or `trace_speed` the loop is open: requests are due at set times. Otherwise it is
// closed: each request that ends is followed by the next.
struct Workload {
  std::string name;
  // The most requests in flight. Only an open loop can do without.
  std::optional<int> concurrency = 1;
  // Requests per second.
  std::optional<double> rate;
  // The standard deviation of the gaps between arrivals over their mean. 1 is Poisson.
  double burstiness = 1;
  // Follows the trace's own times, this much faster.
  std::optional<double> trace_speed;
  // Looks for the highest rate that meets the limits, starting at `rate`.
  bool sweep = false;

  // A repeat sends this many requests, or, if `seconds` is set, sends for that long.
  int requests = 1;
  std::optional<double> seconds;
  int repeats = 1;
  bool warm_up = true;
  // Counts a failed request, in place of failing the run.
  bool keep_going = false;
  Limits limits;

  // Taken in order, and from the start again if need be.
  std::shared_ptr<const Trace> trace;
  Lengths prompt_tokens;
  Lengths output_tokens;
  PromptForm prompt_form = PromptForm::kIds;
  // Ids are drawn below this. Default: what the server says, or else 32,000.
  std::optional<int> vocab_size;
  // Each drawn prompt starts with one of `num_prefixes` prefixes of this length.
  int shared_prefix_tokens = 0;
  int num_prefixes = 1;

  // 0: the trace's adapters, or else the base model.
  int num_adapters = 0;
  // Adapter i is drawn in proportion to (i + 1) to the minus this. None: they are taken in turn.
  std::optional<double> zipf;
  std::string adapter_prefix;
  uint64_t seed = 0;

  bool open_loop() const { return rate || trace_speed; }
};

// One wave of requests to the base model, in the sizes that `name` stands for.
absl::StatusOr<Workload> StandardWorkload(std::string_view name);

// Errors name the flag that sets the field.
absl::Status CheckWorkload(const Workload& workload);

// The most requests in a repeat. Only a closed loop that runs for `seconds` may send fewer.
int RequestsPerRepeat(const Workload& workload);

// As in "16 requests, 16 at once, 128 + 64 tokens". It leaves out the adapters.
std::string DescribeLoad(const Workload& workload);

// "base", "one", "distinct", "uniform", "zipf" or "trace".
std::string_view Popularity(const Workload& workload);

std::string AdapterName(std::string_view prefix, int64_t index);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_WORKLOAD_H_
