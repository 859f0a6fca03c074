#ifndef LORAPLEX_SERVER_GRPC_UNREAD_CALLS_H_
#define LORAPLEX_SERVER_GRPC_UNREAD_CALLS_H_

#include <chrono>
#include <cstddef>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"

struct grpc_call;

namespace loraplex {

// Ends the gRPC calls whose clients have stopped reading, or uploading. gRPC itself would keep such
// a call, and its answer, for as long as the connection lasts. Each call reports its writes here,
// and the server calls Sweep() regularly. Thread-safe.
class UnreadCalls {
 public:
  explicit UnreadCalls(absl::Duration timeout) : timeout_(timeout) {}

  // Notes that `call` has begun to write a message of `bytes`. To take the message, the client has
  // the timeout plus one second for each MiB.
  void Watch(grpc_call* call, size_t bytes);

  // Notes that `call` waits for more of an upload, which the client has the timeout to send.
  void WatchUpload(grpc_call* call);

  // Stops watching `call`. Call it when the message has been taken, and before a watched call is
  // destroyed.
  void Forget(grpc_call* call);

  // Cancels the calls whose time is over.
  void Sweep();

 private:
  using Clock = std::chrono::steady_clock;

  struct Write {
    Clock::time_point began;
    absl::Duration allowed;
    const char* complaint = nullptr;
  };

  const absl::Duration timeout_;
  std::mutex mutex_;
  absl::flat_hash_map<grpc_call*, Write> writes_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_UNREAD_CALLS_H_
