#ifndef LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_
#define LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "engine/executor.h"

namespace loraplex {

// Refuses at once the flags of a layout that the two functions below would refuse. It needs no
// model, so it can come before a download.
absl::Status CheckLayoutOptions(const ExecutorOptions& options);

// For node 0. Waits for the other nodes, if there are any, loads the model on every rank and
// returns the executor that drives them. Destroying it lets the other nodes' RunWorker return.
absl::StatusOr<std::unique_ptr<Executor>> CreateExecutor(const ExecutorOptions& options);

// For every other node. Joins the leader, loads this node's ranks and runs the leader's steps.
// Blocks until the leader shuts down (OK) or any node fails or goes silent (an error). Calls
// `on_loaded`, on any thread, once this node's ranks are loaded.
absl::Status RunWorker(
    const ExecutorOptions& options, const std::function<void()>& on_loaded = [] {});

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_CREATE_EXECUTOR_H_
