#ifndef LORAPLEX_LOADTEST_TRACE_H_
#define LORAPLEX_LOADTEST_TRACE_H_

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "loadtest/workload.h"

namespace loraplex {

// Parses JSON Lines with a request on each; docs/load-testing.md lists the fields. An error names
// the first few bad lines by number.
absl::StatusOr<Trace> ParseTrace(std::string_view text);

absl::StatusOr<Trace> ReadTrace(const std::filesystem::path& path);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_TRACE_H_
