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

// A target waits this long for the server's facts, however short the requests' timeout.
inline constexpr double kMinDescribeSeconds = 10;

// What a server does not tell is empty or zero.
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
  // Since the server started.
  std::optional<int64_t> preemptions;
  std::optional<int64_t> adapter_loads;
};

// Greedy, and past any end-of-sequence token.
struct Request {
  // The prompt is one of these three. `messages` is OpenAI's array, as JSON.
  std::vector<int32_t> token_ids;
  std::string text;
  std::string messages;
  // Empty: the base model.
  std::string adapter;
  int output_tokens = 0;
  // Empty, or a JSON object to merge into an HTTP body.
  std::string extra_body;
};

// What the client saw of one request. Times are those of LoadTarget::Now.
struct Outcome {
  int64_t id = 0;
  // When each output token arrived.
  std::vector<double> tokens;
  double ended = 0;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  // The user has let the model end its answers.
  bool may_be_short = false;
  absl::Status error;
  // With an error: the heading under which to count it, out of a small set.
  std::string error_kind;
};

// A server under load, behind whatever protocol it speaks. The caller's thread drives all requests,
// so that the client takes little from the server's cores. Destroying it cancels the open ones.
class LoadTarget {
 public:
  virtual ~LoadTarget() = default;

  // Must come before the first Send, and only while no request is open.
  virtual absl::StatusOr<ServerFacts> Describe() = 0;

  // Starts a request without blocking. Its one Outcome, even if it is a failure, comes from Wait.
  virtual void Send(int64_t id, const Request& request) = 0;

  // Receives until some requests have ended or the time is `until`. If that time has passed, it
  // still takes a share of what has arrived.
  virtual std::vector<Outcome> Wait(double until) = 0;

  // Seconds since any fixed moment.
  virtual double Now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
  }
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_LOAD_TARGET_H_
