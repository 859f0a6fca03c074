#ifndef LORAPLEX_LOADTEST_LOAD_TARGET_H_
#define LORAPLEX_LOADTEST_LOAD_TARGET_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace loraplex {

// LoadTarget::Describe() waits at least this long for the server, however short the timeout of
// requests is.
inline constexpr double kMinDescribeSeconds = 10;

// What a server says of itself. A fact that it does not report is empty or zero.
struct ServerFacts {
  std::string address;
  std::string model;
  std::string dtype;
  std::string backend;
  int32_t vocab_size = 0;
  int32_t max_context_tokens = 0;
  int64_t weight_bytes = 0;
  int64_t kv_cache_bytes = 0;
  int64_t loaded_adapter_bytes = 0;
  // These count events since the server started.
  std::optional<int64_t> preemptions;
  std::optional<int64_t> adapter_loads;
};

// One request to send. It asks for greedy sampling that goes on past any end-of-sequence token.
struct Request {
  // The prompt is one of these three. `messages` is OpenAI's array, as JSON.
  std::vector<int32_t> token_ids;
  std::string text;
  std::string messages;
  // The adapter's id, which is empty for the base model.
  std::string adapter;
  int output_tokens = 0;
  // If this is not empty, it is a JSON object to merge into the body of an HTTP request.
  std::string extra_body;
  // If this is not empty, it is sent in place of the target's own key.
  std::string api_key;
};

// What the client saw of one request. Times are those of LoadTarget::Now.
struct Outcome {
  int64_t id = 0;
  // The time at which each output token arrived.
  std::vector<double> tokens;
  double ended = 0;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  // Whether the user has let the model end its answers early, so that a short one is no failure.
  bool may_be_short = false;
  absl::Status error;
  // If there is an error, this is the heading under which to count it. There are only a few such
  // headings.
  std::string error_kind;
  // Whether the error is a refusal: the server, or the caller's share of it, is full for now.
  bool refused = false;
};

// A server under load, behind whatever protocol it speaks. The caller starts requests with Send()
// and collects their outcomes with Wait(). That one thread drives all requests, so the client takes
// little from the server's cores. Destroying the target cancels its open requests.
class LoadTarget {
 public:
  virtual ~LoadTarget() = default;

  // Asks the server for its facts. Call it before the first Send(), and only while no request is
  // open.
  virtual absl::StatusOr<ServerFacts> Describe() = 0;

  // Starts a request without blocking. Wait() later returns exactly one Outcome for it, even if it
  // fails.
  virtual void Send(int64_t id, const Request& request) = 0;

  // Receives answers until some requests have ended or Now() reaches `until`, and returns the
  // outcomes of those that ended. If `until` has already passed, it still reads a share of what has
  // arrived.
  virtual std::vector<Outcome> Wait(double until) = 0;

  // Returns the time in seconds since some fixed moment.
  virtual double Now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
  }
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_LOAD_TARGET_H_
