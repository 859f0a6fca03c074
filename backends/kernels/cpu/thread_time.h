#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_THREAD_TIME_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_THREAD_TIME_H_

#include <ctime>

namespace loraplex::cpu {

// Returns the seconds for which this thread ran `work`. They leave out other programs' turns on its
// core, so benchmarks can run on a busy machine.
template <typename Work>
double ThreadSeconds(const Work& work) {
  timespec start{}, end{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
  work();
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  return (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
}

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_THREAD_TIME_H_
