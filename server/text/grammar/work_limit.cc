#include "server/text/grammar/work_limit.h"

#include <malloc.h>
#include <pthread.h>

#include <exception>
#include <new>

#include "absl/strings/str_cat.h"
#include "common/thread_time.h"

namespace loraplex {
namespace {

// Only the pages that are touched take memory.
constexpr int64_t kDeepStackBytes = int64_t{512} << 20;
// Reading a thread's clock is a system call.
constexpr int kAllocationsPerClockRead = 256;

struct Meter {
  void Allocate(size_t size) {
    // An exception from a destructor that an exception runs would end the process.
    if (std::uncaught_exceptions() > 0) return;
    const int64_t stack = stack_top - static_cast<const char*>(__builtin_frame_address(0));
    if (size > static_cast<size_t>(limits.bytes) ||
        bytes + stack + static_cast<int64_t>(size) > limits.bytes) {
      verdict = absl::StatusCode::kResourceExhausted;
    } else if (++allocations % kAllocationsPerClockRead == 0) {
      if (ThreadTime() > deadline) verdict = absl::StatusCode::kDeadlineExceeded;
      if (limits.cancelled != nullptr && *limits.cancelled) verdict = absl::StatusCode::kCancelled;
    }
    // The verdict stands, in case the work catches this.
    if (verdict != absl::StatusCode::kOk) throw std::bad_alloc();
  }

  const WorkLimits& limits;
  const char* const stack_top;
  const absl::Duration deadline = ThreadTime() + limits.cpu_time;
  int64_t bytes = 0;
  int64_t allocations = 0;
  absl::StatusCode verdict = absl::StatusCode::kOk;
};

constinit thread_local Meter* meter = nullptr;

void CountFree(void* memory) {
  if (meter != nullptr) meter->bytes -= static_cast<int64_t>(malloc_usable_size(memory));
}

}  // namespace

absl::StatusOr<int64_t> RunWithin(const WorkLimits& limits, absl::FunctionRef<void()> work) {
  Meter own{limits, static_cast<const char*>(__builtin_frame_address(0))};
  absl::Status thrown;
  meter = &own;
  try {
    work();
    meter = nullptr;
  } catch (const std::exception& error) {
    meter = nullptr;
    thrown = absl::InvalidArgumentError(error.what());
  }
  switch (own.verdict) {
    case absl::StatusCode::kOk:
      if (!thrown.ok()) return thrown;
      return own.bytes;
    case absl::StatusCode::kDeadlineExceeded:
      return absl::DeadlineExceededError(
          absl::StrCat("takes more than ", absl::FormatDuration(limits.cpu_time)));
    case absl::StatusCode::kResourceExhausted:
      return absl::ResourceExhaustedError(
          absl::StrCat("takes more than ", limits.bytes >> 20, " MiB"));
    default:
      return absl::CancelledError("was cancelled");
  }
}

absl::StatusOr<int64_t> RunOnDeepStackWithin(const WorkLimits& limits,
                                             absl::FunctionRef<void()> work) {
  absl::StatusOr<int64_t> result = absl::UnavailableError("found no thread to run on");
  auto task = [&] { result = RunWithin(limits, work); };
  const auto run = [](void* argument) -> void* {
    (*static_cast<decltype(task)*>(argument))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kDeepStackBytes);
  if (pthread_t thread{}; pthread_create(&thread, &attributes, run, &task) == 0) {
    pthread_join(thread, nullptr);
  }
  pthread_attr_destroy(&attributes);
  return result;
}

}  // namespace loraplex

// The linker's --wrap sends the binary's calls of operator new and operator delete here. Shared
// libraries go on calling the real ones.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void* __real__Znwm(size_t size);
void __real__ZdlPv(void* memory);
void __real__ZdlPvm(void* memory, size_t size);

void* __wrap__Znwm(size_t size) {
  loraplex::Meter* const meter = loraplex::meter;
  if (meter == nullptr) return __real__Znwm(size);
  meter->Allocate(size);
  void* const memory = __real__Znwm(size);
  meter->bytes += static_cast<int64_t>(malloc_usable_size(memory));
  return memory;
}

void __wrap__ZdlPv(void* memory) {
  loraplex::CountFree(memory);
  __real__ZdlPv(memory);
}

void __wrap__ZdlPvm(void* memory, size_t size) {
  loraplex::CountFree(memory);
  __real__ZdlPvm(memory, size);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
