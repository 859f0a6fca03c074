// These functions write lines to stderr in such a way that its reader can never hold up a caller. A
// regular file has no reader, and is written at once. Lines for a pipe, a socket or a terminal go
// into a queue of 1 MiB, which a separate thread writes out. A line is dropped if the queue is full
// or if stderr refuses it. All of this is thread-safe.

#ifndef LORAPLEX_COMMON_STANDARD_ERROR_H_
#define LORAPLEX_COMMON_STANDARD_ERROR_H_

#include <cstdint>
#include <string>

namespace loraplex {

// Makes a broken stderr harmless to all who write there, libraries included. The process ignores
// SIGPIPE and SIGXFSZ from now on. If descriptor 2 is closed, it is opened on /dev/null, since the
// next socket would otherwise take its place. Call it before any thread starts.
void GuardStandardError();

// Writes or queues `line`, which must include its line end.
void WriteStandardError(std::string line);

// Waits until the queue has been written, but for no more than a second.
void FlushStandardError();

int64_t DroppedStandardErrorLines();

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_STANDARD_ERROR_H_
