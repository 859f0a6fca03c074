#ifndef LORAPLEX_BENCH_REPORT_H_
#define LORAPLEX_BENCH_REPORT_H_

#include <string>

#include "bench/benchmark.h"

namespace loraplex {

std::string TextReport(const BenchmarkResult& result);

// One object, in ASCII. A distribution without samples is null.
std::string JsonReport(const BenchmarkResult& result);

}  // namespace loraplex

#endif  // LORAPLEX_BENCH_REPORT_H_
