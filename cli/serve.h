#ifndef LORAPLEX_CLI_SERVE_H_
#define LORAPLEX_CLI_SERVE_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand ServeSubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_SERVE_H_
