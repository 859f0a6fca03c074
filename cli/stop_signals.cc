#include "cli/stop_signals.h"

#include <pthread.h>

#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

namespace loraplex {

void OnStopSignal(std::function<void()> action) {
  struct Watcher {
    std::mutex mutex;
    std::function<void()> action;
  };
  // Never freed: its thread runs until the process ends.
  static Watcher* const watcher = new Watcher;

  const std::lock_guard lock(watcher->mutex);
  const bool watching = std::exchange(watcher->action, std::move(action)) != nullptr;
  if (watching) return;
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals] {
    for (int received = 0; sigwait(&signals, &received) == 0;) {
      const std::lock_guard running(watcher->mutex);
      watcher->action();
    }
  }).detach();
}

}  // namespace loraplex
