#ifndef LORAPLEX_CLI_BENCH_H_
#define LORAPLEX_CLI_BENCH_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand BenchSubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_BENCH_H_
