// Writes lines to stderr, so that its reader can never hold up a caller. A regular file has no
// reader and is written at once. Lines for a pipe, a socket or a terminal wait in a queue of 1 MiB
// for a thread of their own. A line that finds the queue full, or that stderr refuses, is dropped.
// All of this is thread-safe.

#ifndef LORAPLEX_COMMON_STANDARD_ERROR_H_
#define LORAPLEX_COMMON_STANDARD_ERROR_H_

#include <cstdint>
#include <string>

namespace loraplex {

// Makes a broken stderr harmless to all who write there, libraries included: the process ignores
// SIGPIPE and SIGXFSZ, and a closed descriptor 2 becomes /dev/null, or else the next socket would
// take its place. Call it before any thread starts.
void GuardStandardError();

// `line` includes its line end.
void WriteStandardError(std::string line);

// Waits until the queue has been written, or for a second.
void FlushStandardError();

int64_t DroppedStandardErrorLines();

}  // namespace loraplex

#endif  // LORAPLEX_COMMON_STANDARD_ERROR_H_
