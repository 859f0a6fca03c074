#ifndef LORAPLEX_BACKENDS_PARALLEL_WORKER_LINKS_H_
#define LORAPLEX_BACKENDS_PARALLEL_WORKER_LINKS_H_

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "backends/parallel/control.pb.h"

namespace loraplex {

// WorkerLinks are the leader's ends of the control connections, one for each node from 1. They end
// together: when one worker is lost or reports that it is broken, the others are told to stop.
// Thread-safe.
class WorkerLinks {
 public:
  // Accepts at IP:PORT the workers that know `secret`. No message of any other caller is read, and
  // it affects nothing. A worker whose hello disagrees with `own` ends the links.
  static absl::StatusOr<std::shared_ptr<WorkerLinks>> Listen(const std::string& address, int nodes,
                                                             control::Hello own, std::string secret,
                                                             std::chrono::milliseconds heartbeat);

  // Call End first, or the workers take the leader for lost.
  virtual ~WorkerLinks() = default;

  // Waits until all have joined, and logs which have not.
  virtual absl::Status AwaitWorkers(std::chrono::steady_clock::time_point deadline) = 0;

  // Sends a command that has no answer. A failure shows in Health.
  virtual void Send(int node, const control::Command& command) = 0;

  // Sends a command and waits for its answer. An error that the answer holds is returned as the
  // result's status. Other calls go on meanwhile.
  virtual absl::StatusOr<control::Report> Call(int node, control::Command command) = 0;

  // Sends a command and returns at once. `answered` must not block. It is called on another thread
  // when the answer comes, and never if the node is lost first.
  virtual void Post(int node, control::Command command, std::function<void()> answered) = 0;

  // Makes the workers return `outcome`, unless the links have ended already.
  virtual void End(const absl::Status& outcome) = 0;

  // Calls `abort` when the links end with an error, or now if they have.
  virtual void OnFailure(std::function<void(const absl::Status&)> abort) = 0;

  // Returns the error that the links ended with, if any.
  virtual absl::Status Health() const = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_WORKER_LINKS_H_
