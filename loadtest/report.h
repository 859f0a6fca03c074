#ifndef LORAPLEX_LOADTEST_REPORT_H_
#define LORAPLEX_LOADTEST_REPORT_H_

#include <string>
#include <string_view>

#include "loadtest/benchmark.h"

namespace loraplex {

// The version of the JSON report. It rises when a field goes or changes its meaning, and not when
// one is added. A report that states no version has version 1.
inline constexpr int kReportVersion = 1;

// Returns the report as a table. It quotes the server's own words unchanged, so escape it before it
// goes to a terminal.
std::string TextReport(const BenchmarkResult& result);

// Returns the report as one JSON object, in ASCII. A distribution without samples is written as
// null.
std::string JsonReport(const BenchmarkResult& result, std::string_view label);

// Describes the limits, as in "200 ms to the first token, 50 ms per token". The result is empty if
// none is set.
std::string DescribeLimits(const Limits& limits);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_REPORT_H_
