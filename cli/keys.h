#ifndef LORAPLEX_CLI_KEYS_H_
#define LORAPLEX_CLI_KEYS_H_

#include "cli/subcommand.h"

namespace loraplex {

Subcommand KeysSubcommand();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_KEYS_H_
