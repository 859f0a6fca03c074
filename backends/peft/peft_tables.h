// The two tables are the embedding and the head, which an adapter may resize, and which may be one
// tied weight. Some models have a second embedding, which is resized with them and never tied.

#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_TABLES_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_TABLES_H_

#include <cstdint>

#include "backends/peft/base_modules.h"
#include "backends/peft/module_changes.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tensors.h"

namespace loraplex {

inline bool IsTable(const Module& module) {
  return module.role == ModuleRole::kEmbedding || module.role == ModuleRole::kHead;
}

// Returns the rows of the first table that the adapter saved, or else of the base's.
int64_t CountTokens(const PeftTensors& tensors, const BaseModules& base);

// Gives each of the two what PEFT would make it share with the other. `head_path` is as the adapter
// spells it, `changes` holds what the file says of each, and `shared` the table that it saved in
// the base's place, if any.
absl::Status TieTables(const PeftConfig& config, const BaseModules& base,
                       std::string_view head_path, const at::Tensor& shared,
                       ModuleChanges& changes);

// Takes the place of TieTables for an adapter that never runs the head, and drops its change to it.
void DropHead(const BaseModules& base, const at::Tensor& shared, ModuleChanges& changes);

// Fails unless the adapter has a weight for each table, a second embedding too, that it uses and
// that its vocabulary outgrows. It comes after TieTables.
absl::Status CheckAddedTokens(const BaseModules& base, int64_t tokens, bool uses_head,
                              const ModuleChanges& changes);

// Makes the embedding's change mean what it did in training under a PEFT that left the embedding's
// scale off it. It comes after TieTables, since the head's share was never scaled.
absl::Status UndoMissedScale(const PeftConfig& config, const BaseModules& base,
                             ModuleChanges& changes);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_TABLES_H_
