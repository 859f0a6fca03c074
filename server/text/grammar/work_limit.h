#ifndef LORAPLEX_SERVER_TEXT_GRAMMAR_WORK_LIMIT_H_
#define LORAPLEX_SERVER_TEXT_GRAMMAR_WORK_LIMIT_H_

// A short grammar can ask for any amount of time and memory, and xgrammar has no way to be told to
// stop. But it allocates all the time. So the binary is linked with a check in front of operator
// new, which throws on a thread that is past its limits. On other threads the check only reads one
// thread-local pointer.

#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace loraplex {

struct WorkLimits {
  // This counts only the time for which the thread runs, so a busy machine changes no outcome.
  absl::Duration cpu_time;
  // This limits what the work has allocated and not freed.
  int64_t bytes = 0;
  // The work ends soon after this becomes true. It is optional.
  const std::atomic<bool>* cancelled = nullptr;
};

// Runs `work` on this thread, and returns by how many bytes it has grown the heap. Fails with
// DEADLINE_EXCEEDED or RESOURCE_EXHAUSTED if it went past a limit, with CANCELLED, or with
// INVALID_ARGUMENT if it threw an exception of its own. Any allocation in `work` may throw, so what
// it was changing must not be used after a failure.
absl::StatusOr<int64_t> RunWithin(const WorkLimits& limits, absl::FunctionRef<void()> work);

// Does the same on a new thread, whose stack holds any recursion over a text of up to a megabyte.
absl::StatusOr<int64_t> RunOnDeepStackWithin(const WorkLimits& limits,
                                             absl::FunctionRef<void()> work);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_GRAMMAR_WORK_LIMIT_H_
