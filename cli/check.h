#ifndef LORAPLEX_CLI_CHECK_H_
#define LORAPLEX_CLI_CHECK_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand CheckSubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_CHECK_H_
