#ifndef LORAPLEX_LOADTEST_REQUEST_SOURCE_H_
#define LORAPLEX_LOADTEST_REQUEST_SOURCE_H_

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "loadtest/load_target.h"
#include "loadtest/workload.h"

namespace loraplex {

// Draws the requests of a workload that has passed CheckWorkload. Tokens, lengths, adapters and
// times each have their own stream of the seed, so changing one leaves the others as they were.
class RequestSource {
 public:
  RequestSource(Workload workload, ServerFacts server);

  // Short requests that fill a batch, put the shared prefixes in the cache, and load every adapter
  // or, if very many are drawn at random, the popular ones.
  int warm_up_requests() const { return warm_up_requests_; }
  int warm_up_concurrency() const { return warm_up_concurrency_; }
  Request WarmUp(int index);

  // Request `index` of a repeat. A drawn prompt has new tokens after its shared prefix, and drawn
  // lengths are cut to fit the server's context.
  Request Next(int index);

  // When each request of an open loop's repeat is due, in seconds. `pace` is the workload, or a
  // sweep's variant of it. Drawn gaps are scaled so that their mean is exactly that of the rate.
  std::vector<double> Arrivals(const Workload& pace);

 private:
  void DrawPrompt(int tokens, int prefix, Request& request);
  std::string DrawAdapter();

  const Workload workload_;
  const ServerFacts server_;
  std::mt19937_64 token_random_;
  std::mt19937_64 length_random_;
  std::mt19937_64 prefix_random_;
  std::mt19937_64 adapter_random_;
  std::mt19937_64 arrival_random_;
  std::uniform_int_distribution<int32_t> token_;
  std::discrete_distribution<int> popularity_;
  int64_t adapters_drawn_ = 0;
  std::vector<const TraceEntry*> first_of_each_adapter_;
  int warm_up_concurrency_ = 0;
  int warm_up_requests_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_REQUEST_SOURCE_H_
