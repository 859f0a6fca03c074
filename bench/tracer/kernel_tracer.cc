// Records every kernel, copy and fill that a process runs on a GPU, those in graphs included.
//
//   KERNEL_TRACE=FILE CUDA_INJECTION64_PATH=LIBRARY LD_PRELOAD=LIBRARY PROGRAM
//
// FILE gets a line for each, in no order, with tabs between its start and end in nanoseconds, its
// stream, grid, block and name. It is brought up to date every second, at exit, and whenever
// FILE.flush appears, which is then removed. LD_PRELOAD is only for programs that end in _Exit.

#include <cupti.h>
#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>

namespace loraplex {
namespace {

// cupti_activity.h names the struct of each kind of record, and a release may move to a new one.
static_assert(CUPTI_API_VERSION / 100 == 1300, "check these structs against cupti_activity.h");
using KernelRecord = CUpti_ActivityKernel10;
using CopyRecord = CUpti_ActivityMemcpy6;
using FillRecord = CUpti_ActivityMemset4;

constexpr size_t kBufferBytes = 4 << 20;
constexpr auto kPollPeriod = std::chrono::milliseconds(10);
constexpr int kPollsPerFlush = 100;

struct Trace {
  std::FILE* file;
  std::mutex writing;
  std::unordered_map<std::string, std::string> demangled;
  std::mutex flushing;
};

// Never freed: CUPTI's threads run until the process ends.
std::atomic<Trace*> trace = nullptr;

bool Succeeded(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return true;
  const char* text = "unknown error";
  cuptiGetResultString(result, &text);
  std::fprintf(stderr, "kernel tracer: %s\n", text);
  return false;
}

const char* Demangled(const char* name) {
  const auto [entry, added] = trace.load()->demangled.try_emplace(name, name);
  if (added) {
    char* const text = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
    if (text != nullptr) entry->second = text;
    std::free(text);
  }
  return entry->second.c_str();
}

const char* NameOf(const CopyRecord& copy) {
  if (copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD) return "memcpy to the device";
  return copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "memcpy to the host" : "memcpy";
}

// Its bytes stand in for the grid.
template <typename Record>
void WriteTransfer(std::FILE* file, const Record& record, const char* name) {
  std::fprintf(file, "%" PRIu64 "\t%" PRIu64 "\t%u\t%" PRIu64 ",1,1\t1,1,1\t%s\n", record.start,
               record.end, record.streamId, record.bytes, name);
}

void Write(std::FILE* file, const CUpti_Activity& record) {
  if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto& kernel = reinterpret_cast<const KernelRecord&>(record);
    std::fprintf(file, "%" PRIu64 "\t%" PRIu64 "\t%u\t%d,%d,%d\t%d,%d,%d\t%s\n", kernel.start,
                 kernel.end, kernel.streamId, kernel.gridX, kernel.gridY, kernel.gridZ,
                 kernel.blockX, kernel.blockY, kernel.blockZ,
                 Demangled(kernel.name != nullptr ? kernel.name : "unnamed"));
  } else if (record.kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto& copy = reinterpret_cast<const CopyRecord&>(record);
    WriteTransfer(file, copy, NameOf(copy));
  } else if (record.kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    WriteTransfer(file, reinterpret_cast<const FillRecord&>(record), "memset");
  }
}

void CUPTIAPI GiveBuffer(uint8_t** buffer, size_t* bytes, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::calloc(kBufferBytes, 1));
  *bytes = kBufferBytes;
  *max_records = 0;
}

void CUPTIAPI TakeBuffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t, size_t used) {
  Trace& state = *trace;
  const std::lock_guard lock(state.writing);
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    Write(state.file, *record);
  }
  std::fflush(state.file);
  std::free(buffer);
  size_t dropped = 0;
  cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
  if (dropped > 0) std::fprintf(stderr, "kernel tracer: %zu records were dropped\n", dropped);
}

// A forced flush also writes work that has not ended, with times of 0.
void Flush(bool forced) {
  const std::lock_guard lock(trace.load()->flushing);
  Succeeded(cuptiActivityFlushAll(forced ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0));
}

// Only once, so that a watchdog's exit gets past a flush that hangs.
void FlushAtExit() {
  static std::atomic_flag begun;
  if (trace != nullptr && !begun.test_and_set()) Flush(/*forced=*/true);
}

void KeepFlushing(const std::string& request) {
  // Signals are for the program's own threads.
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  for (int64_t poll = 1;; ++poll) {
    std::this_thread::sleep_for(kPollPeriod);
    if (access(request.c_str(), F_OK) == 0) {
      Flush(/*forced=*/true);
      unlink(request.c_str());
    } else if (poll % kPollsPerFlush == 0) {
      Flush(/*forced=*/false);
    }
  }
}

bool Start() {
  const char* const path = std::getenv("KERNEL_TRACE");
  std::FILE* const file = path != nullptr ? std::fopen(path, "we") : nullptr;
  if (file == nullptr) {
    std::fputs("kernel tracer: $KERNEL_TRACE must name a file that can be written\n", stderr);
    return false;
  }
  trace = new Trace{.file = file};
  if (!Succeeded(cuptiActivityRegisterCallbacks(GiveBuffer, TakeBuffer)) ||
      !Succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)) ||
      !Succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY)) ||
      !Succeeded(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET))) {
    return false;
  }
  std::atexit(FlushAtExit);
  std::thread(KeepFlushing, std::string(path) + ".flush").detach();
  return true;
}

}  // namespace
}  // namespace loraplex

// The driver calls this as it starts.
extern "C" int InitializeInjection() {
  static const bool started = loraplex::Start();
  return started ? 1 : 0;
}

// The server ends this way, which runs no exit handlers.
extern "C" void _Exit(int status) noexcept {
  loraplex::FlushAtExit();
  _exit(status);
}
