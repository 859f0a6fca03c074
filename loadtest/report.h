#ifndef LORAPLEX_LOADTEST_REPORT_H_
#define LORAPLEX_LOADTEST_REPORT_H_

#include <string>
#include <string_view>

#include "loadtest/benchmark.h"

namespace loraplex {

// Holds the server's words as they came, so escape it for a terminal.
std::string TextReport(const BenchmarkResult& result);

// One object, in ASCII. A distribution without samples is null.
std::string JsonReport(const BenchmarkResult& result, std::string_view label);

// As in "200 ms to the first token, 50 ms per token". Empty without limits.
std::string DescribeLimits(const Limits& limits);

}  // namespace loraplex

#endif  // LORAPLEX_LOADTEST_REPORT_H_
