#ifndef LORAPLEX_LOADTEST_HTML_REPORT_H_
#define LORAPLEX_LOADTEST_HTML_REPORT_H_

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace loraplex {

// One self-contained page that lays saved JsonReports over each other. Runs that differ only in
// their number of adapters also form a line of throughput against it. An error names the file.
absl::StatusOr<std::string> HtmlReportOfFiles(std::span<const std::string_view> paths);

// The same for one JsonReport.
absl::StatusOr<std::string> HtmlReport(std::string_view json_report);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_HTML_REPORT_H_
