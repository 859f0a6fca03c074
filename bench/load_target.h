#ifndef LORAPLEX_BENCH_LOAD_TARGET_H_
#define LORAPLEX_BENCH_LOAD_TARGET_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/workload.h"

namespace loraplex {

struct ServerFacts {
  std::string model;
  std::string dtype;
  std::string backend;
  int32_t vocab_size = 0;
  int32_t max_context_tokens = 0;
  int64_t weight_bytes = 0;
  int64_t kv_cache_bytes = 0;
  int64_t loaded_adapter_bytes = 0;
  // Since the server started.
  int64_t preemptions = 0;
  int64_t adapter_loads = 0;
  int64_t cached_tokens = 0;
};

// What the client saw of one request, in seconds since its run began.
struct RequestTiming {
  double sent = 0;
  // When each output token arrived.
  std::vector<double> tokens;
};

// A server under load, behind whatever protocol it speaks.
class LoadTarget {
 public:
  virtual ~LoadTarget() = default;

  virtual absl::StatusOr<ServerFacts> Describe() = 0;

  // Sends the requests in order, at most `concurrency` at once, and returns a timing for each. The
  // first failure cancels the rest and is returned.
  virtual absl::StatusOr<std::vector<RequestTiming>> Run(std::span<const Request> requests,
                                                         int concurrency) = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BENCH_LOAD_TARGET_H_
