#ifndef LORAPLEX_COMMON_THREAD_TIME_H_
#define LORAPLEX_COMMON_THREAD_TIME_H_

#include <ctime>

#include "absl/time/time.h"

namespace loraplex {

// Returns the time for which the calling thread has run. Unlike the wall clock, it does not make
// work look slow on a busy machine. Reading it is a system call.
inline absl::Duration ThreadTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_THREAD_TIME_H_
