#ifndef LORAPLEX_CLI_VLLM_FLAGS_H_
#define LORAPLEX_CLI_VLLM_FLAGS_H_

#include <span>

#include "cli/foreign_flag.h"

namespace loraplex {

// Returns what `loraplex serve` does with the flags of `vllm serve` that it does not have itself.
// docs/from-vllm.md lists them all, and a test keeps the two in step.
std::span<const ForeignFlag> VllmFlags();

}  // namespace loraplex

#endif  // LORAPLEX_CLI_VLLM_FLAGS_H_
