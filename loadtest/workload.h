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
// The most output tokens in a run. There is a limit because the time of each one is held in memory.
inline constexpr double kMaxRunTokens = 1e8;

struct TraceEntry {
  // If the request lacks a prompt or the length of its answer, the workload draws one.
  Request request;
  // The length of the prompt to draw, or 0 if the entry does not give one.
  int prompt_tokens = 0;
  // The time at which the request is due, in seconds after the first entry.
  double time = 0;
};

// A trace is a recorded list of requests, to be sent in place of drawn ones.
struct Trace {
  std::string name;
  // A trace has at least one entry. If the entries have times, they are sorted by them.
  std::vector<TraceEntry> entries;
  bool timed = false;
};

// How drawn prompts are sent: as random token ids, or as random words, plain or in a chat message.
enum class PromptForm { kIds, kText, kChat };

// A request is good if it is answered within each limit that is set.
struct Limits {
  std::optional<double> first_token_ms;
  // This limit applies to the request's mean time between tokens.
  std::optional<double> token_ms;
  std::optional<double> request_ms;
  // The share of requests that must be good.
  double attainment = 0.95;

  bool any() const { return first_token_ms || token_ms || request_ms; }
};

// The load to put on a server. If `rate` or `trace_speed` is set, the loop is open: requests are
// due at set times, whether or not earlier ones have ended. Otherwise the loop is closed: each
// request that ends is followed by the next.
struct Workload {
  std::string name;
  // The most requests in flight. Only an open loop may leave this unset.
  std::optional<int> concurrency = 1;
  // The rate at which requests are due, per second.
  std::optional<double> rate;
  // The standard deviation of the gaps between arrivals, divided by their mean. A value of 1 gives
  // Poisson arrivals.
  double burstiness = 1;
  // If this is set, requests are due at the trace's own times, sped up by this factor.
  std::optional<double> trace_speed;
  // Whether to search for the highest rate that meets the limits, starting at `rate`.
  bool sweep = false;

  // A repeat sends this many requests, or, if `seconds` is set, sends for that long.
  int requests = 1;
  std::optional<double> seconds;
  int repeats = 1;
  bool warm_up = true;
  // Whether a failed request is only counted. Otherwise it fails the run.
  bool keep_going = false;
  Limits limits;

  // If there is a trace, its requests are sent in order, starting over if more are needed.
  std::shared_ptr<const Trace> trace;
  Lengths prompt_tokens;
  Lengths output_tokens;
  PromptForm prompt_form = PromptForm::kIds;
  // Token ids are drawn below this. If it is unset, the size that the server reports is used, or
  // else 32,000.
  std::optional<int> vocab_size;
  // Each drawn prompt starts with one of `num_prefixes` prefixes of this length.
  int shared_prefix_tokens = 0;
  int num_prefixes = 1;

  // The number of adapters that the requests use. With 0 they use the trace's adapters, or the base
  // model if there is no trace.
  int num_adapters = 0;
  // If this exponent s is set, adapter i is drawn with a chance in proportion to 1 / (i + 1)^s.
  // Otherwise the adapters are taken in turn.
  std::optional<double> zipf;
  // The adapters' ids are `adapter_ids`, or else this prefix followed by their numbers.
  std::string adapter_prefix;
  std::vector<std::string> adapter_ids;
  uint64_t seed = 0;

  bool open_loop() const { return rate || trace_speed; }
};

// Returns the standard workload `name`: one wave of requests to the base model, in the sizes that
// the name stands for.
absl::StatusOr<Workload> StandardWorkload(std::string_view name);

// Checks the workload's fields. An error names the flag that sets the field at fault.
absl::Status CheckWorkload(const Workload& workload);

// Returns the most requests that a repeat sends. Only a closed loop that runs for `seconds` may
// send fewer.
int RequestsPerRepeat(const Workload& workload);

// Describes the load, as in "16 requests, 16 at once, 128 + 64 tokens". It leaves out the adapters.
std::string DescribeLoad(const Workload& workload);

// Returns the report's word for how adapters are chosen: "base", "one", "distinct", "uniform",
// "zipf" or "trace".
std::string_view Popularity(const Workload& workload);

std::string AdapterName(std::string_view prefix, int64_t index);

// Returns the id of the workload's adapter `index`, which must be below `num_adapters`.
std::string AdapterId(const Workload& workload, int64_t index);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_WORKLOAD_H_
