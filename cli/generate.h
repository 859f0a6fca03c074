#ifndef LORAPLEX_CLI_GENERATE_H_
#define LORAPLEX_CLI_GENERATE_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand GenerateSubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_GENERATE_H_
