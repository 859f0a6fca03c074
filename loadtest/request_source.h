#ifndef LORAPLEX_LOADTEST_REQUEST_SOURCE_H_
#define LORAPLEX_LOADTEST_REQUEST_SOURCE_H_

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "loadtest/load_target.h"
#include "loadtest/workload.h"

namespace loraplex {

// Draws the requests of a workload, which must have passed CheckWorkload(). Tokens, lengths,
// adapters and times each come from their own random stream of the seed, so changing how one is
// drawn leaves the others as they were.
class RequestSource {
 public:
  RequestSource(Workload workload, ServerFacts server);

  // The warm-up consists of short requests that fill a batch, put the shared prefixes in the cache,
  // and load every adapter. If adapters are drawn at random from very many, it loads only the
  // popular ones.
  int warm_up_requests() const { return warm_up_requests_; }
  int warm_up_concurrency() const { return warm_up_concurrency_; }
  Request WarmUp(int index);

  // Returns request `index` of a repeat. A drawn prompt has new tokens after its shared prefix, and
  // drawn lengths are cut to fit the server's context.
  Request Next(int index);

  // Returns the time in seconds at which each request is due, for one repeat of an open loop.
  // `pace` is the workload itself, or a copy of it with the rate that a sweep is trying. The drawn
  // gaps are scaled so that their mean matches the rate exactly.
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
