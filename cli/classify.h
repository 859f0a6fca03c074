#ifndef LORAPLEX_CLI_CLASSIFY_H_
#define LORAPLEX_CLI_CLASSIFY_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand ClassifySubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_CLASSIFY_H_
