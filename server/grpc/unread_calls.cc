#include "server/grpc/unread_calls.h"

#include <utility>
#include <vector>

#include "grpc/grpc.h"

namespace loraplex {

void UnreadCalls::Watch(grpc_call* call, size_t bytes) {
  const Write write{Clock::now(), timeout_ + absl::Seconds(bytes >> 20),
                    "the answer was not read in time (--unread_timeout)"};
  const std::lock_guard lock(mutex_);
  writes_[call] = write;
}

void UnreadCalls::WatchUpload(grpc_call* call) {
  const std::lock_guard lock(mutex_);
  writes_[call] = {Clock::now(), timeout_, "the upload has stalled (--unread_timeout)"};
}

void UnreadCalls::Forget(grpc_call* call) {
  const std::lock_guard lock(mutex_);
  writes_.erase(call);
}

void UnreadCalls::Sweep() {
  std::vector<std::pair<grpc_call*, const char*>> late;
  {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (const auto& [call, write] : writes_) {
      if (absl::FromChrono(now - write.began) < write.allowed) continue;
      grpc_call_ref(call);
      late.emplace_back(call, write.complaint);
    }
  }
  // Without the lock, because a call's reactions may run at once.
  for (const auto& [call, complaint] : late) {
    grpc_call_cancel_with_status(call, GRPC_STATUS_DEADLINE_EXCEEDED, complaint, nullptr);
    grpc_call_unref(call);
  }
}

}  // namespace loraplex
