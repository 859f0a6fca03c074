#include "common/standard_error.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>

namespace loraplex {
namespace {

constexpr size_t kMaxQueuedBytes = 1 << 20;
constexpr std::chrono::seconds kFlushTime(1);

std::atomic<int64_t> dropped_lines = 0;

void WriteOrDrop(std::string_view line) {
  while (!line.empty()) {
    const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
    if (written > 0) {
      line.remove_prefix(written);
    } else if (written < 0 && errno == EAGAIN) {
      // Whoever shares the pipe may have made it non-blocking.
      pollfd writable = {STDERR_FILENO, POLLOUT};
      poll(&writable, 1, /*timeout=*/-1);
    } else if (written == 0 || errno != EINTR) {
      ++dropped_lines;
      return;
    }
  }
}

class Writer {
 public:
  // Never freed: its thread runs until the process ends.
  static Writer& Get() {
    static Writer* const writer = new Writer;
    return *writer;
  }

  void Write(std::string line) {
    const std::lock_guard lock(mutex_);
    if (to_file_) return WriteOrDrop(line);
    if (unwritten_bytes_ >= kMaxQueuedBytes) {
      ++dropped_lines;
      return;
    }
    unwritten_bytes_ += line.size();
    queue_.push_back(std::move(line));
    changed_.notify_all();
  }

  void Flush() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kFlushTime, [this] { return unwritten_bytes_ == 0; });
  }

 private:
  Writer() {
    struct stat status = {};
    to_file_ = fstat(STDERR_FILENO, &status) == 0 && S_ISREG(status.st_mode);
    if (to_file_) return;
    // The thread inherits this mask, and so never takes a SIGTERM that another thread waits for.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] { Drain(); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void Drain() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const std::string line = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      WriteOrDrop(line);
      lock.lock();
      unwritten_bytes_ -= line.size();
      changed_.notify_all();
    }
  }

  bool to_file_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> queue_;
  // It counts the line that is being written too.
  size_t unwritten_bytes_ = 0;
};

}  // namespace

void GuardStandardError() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Each call takes the lowest free descriptor, and 0 and 1 may be closed as well.
  while (fcntl(STDERR_FILENO, F_GETFD) < 0 && open("/dev/null", O_RDWR) >= 0) continue;
}

void WriteStandardError(std::string line) { Writer::Get().Write(std::move(line)); }

void FlushStandardError() { Writer::Get().Flush(); }

int64_t DroppedStandardErrorLines() { return dropped_lines; }

}  // namespace loraplex
