// Makes ThreadSanitizer usable beside Abseil and gRPC, which come prebuilt, so that it sees none of
// their synchronization. The functions here take the place of the libraries' own, call them, and
// tell the sanitizer the order that they give.

#ifdef __SANITIZE_THREAD__

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

struct grpc_completion_queue;
struct grpc_cq_completion;

namespace {

// Returns the library's own definition of the function that calls this.
template <typename Function>
[[gnu::noinline]] Function* Original() {
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

}  // namespace

// The libraries also order their own memory by atomics, as when they count a Status's copies down.
// Races between two accesses of our code still show.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libgrpc.so\ncalled_from_lib:libabsl_status.so\n"
         "race:absl::*::StatusRep::Unref\nrace:absl::*::Status::Unref\n";
}

// The header declares it only for a build with the sanitizer, so the library lacks it.
void absl::Mutex::Dtor() { __tsan_mutex_destroy(this, __tsan_mutex_not_static); }

void absl::Mutex::lock() {
  static auto* const original = Original<void(Mutex*)>();
  original(this);
  __tsan_acquire(this);
}

bool absl::Mutex::try_lock() {
  static auto* const original = Original<bool(Mutex*)>();
  const bool locked = original(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void absl::Mutex::unlock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_release(this);
  original(this);
}

bool absl::Mutex::LockWhenCommon(const Condition& condition,
                                 synchronization_internal::KernelTimeout timeout, bool write) {
  static auto* const original = Original<bool(Mutex*, const Condition&, decltype(timeout), bool)>();
  const bool holds = original(this, condition, timeout, write);
  __tsan_acquire(this);
  return holds;
}

bool absl::CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout timeout) {
  static auto* const original = Original<bool(CondVar*, Mutex*, decltype(timeout))>();
  __tsan_release(mutex);
  const bool timed_out = original(this, mutex, timeout);
  __tsan_acquire(mutex);
  return timed_out;
}

// What comes before the start of a call's operations comes before their end.
extern "C" int grpc_call_start_batch(void* call, const void* operations, size_t count, void* tag,
                                     void* reserved) {
  static auto* const original = Original<decltype(grpc_call_start_batch)>();
  __tsan_release(tag);
  return original(call, operations, count, tag, reserved);
}

void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* argument,
                    grpc_cq_completion* storage, bool internal) {
  static auto* const original = Original<decltype(grpc_cq_end_op)>();
  __tsan_acquire(tag);
  original(queue, tag, std::move(error), done, argument, storage, internal);
}

#endif
