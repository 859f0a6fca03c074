#ifndef LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_
#define LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "engine/executor.h"

namespace loraplex {

// Node 0 calls this. It waits for the other nodes, if there are any, loads the model on every rank
// and returns the executor that drives them. Destroying that lets the other nodes' RunWorker
// return.
absl::StatusOr<std::unique_ptr<Executor>> CreateExecutor(const ExecutorOptions& options);

// Every other node calls this. It joins the leader, loads this node's ranks and runs the leader's
// steps. It blocks until the leader shuts down (OK) or any node fails or goes silent (an error). It
// calls `on_loaded`, on any thread, once this node's ranks are loaded.
absl::Status RunWorker(
    const ExecutorOptions& options, const std::function<void()>& on_loaded = [] {});

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_
