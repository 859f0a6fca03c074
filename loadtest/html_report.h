#ifndef LORAPLEX_LOADTEST_HTML_REPORT_H_
#define LORAPLEX_LOADTEST_HTML_REPORT_H_

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// Reads files that JsonReport() wrote, and returns one self-contained page that plots their runs
// over each other. Runs that differ only in their number of adapters also form a line of throughput
// against that number. A run's tenants are shown beside its total. An error names the file.
absl::StatusOr<std::string> HtmlReportOfFiles(std::span<const std::string_view> paths);

// Returns such a page for the text of a single JsonReport().
absl::StatusOr<std::string> HtmlReport(std::string_view json_report);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_HTML_REPORT_H_
