#ifndef LORAPLEX_CLI_ADAPTERS_H_
#define LORAPLEX_CLI_ADAPTERS_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand AdaptersSubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_ADAPTERS_H_
