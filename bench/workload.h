// What a benchmark asks of a server. Every request is greedy and ignores end-of-sequence tokens.

#ifndef LORAPLEX_BENCH_WORKLOAD_H_
#define LORAPLEX_BENCH_WORKLOAD_H_

#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace loraplex {

// The limit of each count in a Workload.
inline constexpr int kMaxWorkloadCount = 1'000'000;

struct Workload {
  std::string name;
  // Requests in flight at once: each one that ends is followed by the next.
  int concurrency = 1;
  // In each repeat.
  int requests = 1;
  int prompt_tokens = 1;
  int output_tokens = 1;
  int repeats = 1;
  // The start of every prompt that all have in common.
  int shared_prefix_tokens = 0;
  // 0: the base model.
  int num_adapters = 0;
  // Adapter i is drawn in proportion to (i + 1) to the minus this. None: they are taken in turn.
  std::optional<double> zipf;
  std::string adapter_prefix;
  uint64_t seed = 0;
};

// One wave of requests to the base model, in the sizes that `name` stands for.
absl::StatusOr<Workload> StandardWorkload(std::string_view name);

// Errors name the flag that sets the field.
absl::Status CheckWorkload(const Workload& workload);

std::string AdapterName(std::string_view prefix, int64_t index);

struct Request {
  std::vector<int32_t> prompt;
  std::string adapter;
  int output_tokens = 0;
};

// Draws a workload's requests, each with random tokens of its own after the shared prefix.
class RequestSource {
 public:
  RequestSource(Workload workload, int32_t vocab_size);

  // Short requests that fill a batch, put the shared prefix in the cache, and load every adapter
  // or, under Zipf's law, the popular ones.
  std::vector<Request> WarmUp();
  std::vector<Request> NextRepeat();

 private:
  std::vector<Request> Draw(int count, int prompt_tokens, int output_tokens);

  Workload workload_;
  std::mt19937_64 random_;
  std::uniform_int_distribution<int32_t> token_;
  std::discrete_distribution<int> popularity_;
  std::vector<int32_t> shared_prefix_;
  int64_t drawn_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BENCH_WORKLOAD_H_
