#ifndef LORAPLEX_BACKENDS_KERNELS_CPU_STEP_THREADS_H_
#define LORAPLEX_BACKENDS_KERNELS_CPU_STEP_THREADS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"

namespace loraplex::cpu {

class ThreadPool;

// While StepThreads live, the thread that made them runs a rank's step, and what it does between
// two kernels can use the kernels' threads too. Their static methods work on any thread, and in any
// back end: without StepThreads, the caller does its work alone.
class StepThreads {
 public:
  // The calling thread becomes the pool's first, and stays on that thread's node afterwards. `pool`
  // may be null.
  explicit StepThreads(std::shared_ptr<ThreadPool> pool);
  ~StepThreads();
  StepThreads(const StepThreads&) = delete;
  StepThreads& operator=(const StepThreads&) = delete;

  // Does as ThreadPool::ForPieces. A task of the pool must not call it.
  static void ForPieces(int64_t count, int64_t least,
                        absl::FunctionRef<void(int64_t begin, int64_t end)> task);

  // Runs one item of a loop that another rank of this process is in, and returns whether there was
  // one. A rank that waits for the others calls it.
  static bool HelpOtherRanks();

 private:
  std::shared_ptr<ThreadPool> pool_;
  // Another rank may be destroyed while this one looks at its pool.
  std::vector<std::shared_ptr<ThreadPool>> others_;
};

}  // namespace loraplex::cpu

#endif  // LORAPLEX_BACKENDS_KERNELS_CPU_STEP_THREADS_H_
