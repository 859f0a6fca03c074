#ifndef LORAPLEX_BACKENDS_PARALLEL_IN_PARALLEL_H_
#define LORAPLEX_BACKENDS_PARALLEL_IN_PARALLEL_H_

#include <algorithm>
#include <future>
#include <type_traits>
#include <vector>

namespace loraplex {

// Returns work(0) to work(count - 1), each called on a thread of its own. Starting those threads is
// too slow for a step.
template <typename Work, typename Result = std::invoke_result_t<Work, int>>
std::vector<Result> InParallel(int count, const Work& work) {
  std::vector<std::future<Result>> futures(count);
  for (int i = 0; i < count; ++i) futures[i] = std::async(std::launch::async, std::cref(work), i);
  std::vector<Result> results(count);
  std::ranges::transform(futures, results.begin(), &std::future<Result>::get);
  return results;
}

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_IN_PARALLEL_H_
