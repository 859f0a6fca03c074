#ifndef LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_
#define LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "engine/executor.h"

namespace loraplex {

// Loads the model on every rank and returns the executor that drives them. For node 0.
absl::StatusOr<std::unique_ptr<Executor>> CreateExecutor(const ExecutorOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_
