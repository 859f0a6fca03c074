// The embedding and the head, which an adapter may resize, and which may be one tied table.

#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_TABLES_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_TABLES_H_

#include <cstdint>

#include "backends/peft/module_changes.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tensors.h"

namespace loraplex {

// The rows of the first table that the adapter saved, or else of the base's.
int64_t CountTokens(const PeftTensors& tensors, const BaseModules& base);

// Gives each of the two what PEFT would make it share with the other. `changes` holds what the
// file says of each, `shared` the table that it saved in the base's place, if any.
absl::Status TieTables(const PeftConfig& config, const BaseModules& base, const at::Tensor& shared,
                       int64_t tokens, ModuleChanges& changes);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_TABLES_H_
