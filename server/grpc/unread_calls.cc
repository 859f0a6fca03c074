#include "server/grpc/unread_calls.h"

#include <vector>

#include "grpc/grpc.h"

namespace loraplex {

void UnreadCalls::Watch(grpc_call* call, size_t bytes) {
  const Write write{Clock::now(), timeout_ + absl::Seconds(bytes >> 20)};
  const std::lock_guard lock(mutex_);
  writes_[call] = write;
}

void UnreadCalls::Forget(grpc_call* call) {
  const std::lock_guard lock(mutex_);
  writes_.erase(call);
}

void UnreadCalls::Sweep() {
  std::vector<grpc_call*> late;
  {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (const auto& [call, write] : writes_) {
      if (absl::FromChrono(now - write.began) < write.allowed) continue;
      grpc_call_ref(call);
      late.push_back(call);
    }
  }
  // Without the lock, because a call's reactions may run at once.
  for (grpc_call* call : late) {
    grpc_call_cancel_with_status(call, GRPC_STATUS_DEADLINE_EXCEEDED,
                                 "the answer was not read in time (--unread_timeout)", nullptr);
    grpc_call_unref(call);
  }
}

}  // namespace loraplex
