#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_ADAPTER_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_ADAPTER_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/peft/module_changes.h"
#include "engine/executor.h"

namespace loraplex {

struct PeftAdapter {
  // What tying makes of a change to the embedding or the head is already spelled out for both.
  ModuleChanges modules;
  // The rows of its embedding and head.
  int64_t tokens = 0;
  std::vector<int32_t> invocation_tokens;
  std::string digest;
  // The path or hub id of what it was trained on. May be empty.
  std::string base_model;
  // OriginalModel sets this if `base_model` is by its name another model than the served one.
  bool names_other_base = false;
};

// Reads a PEFT folder. Every tensor and config field is applied, or else the result is an
// INVALID_ARGUMENT that names it. `architecture` is the base's, as its config spells it.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const AdapterSource& source, const BaseModules& base,
                                            std::string_view architecture, at::ScalarType dtype);

// The refusal of an adapter that needs `bytes`, more than the source allows.
absl::Status OverBudget(int64_t bytes, const AdapterSource& source);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_ADAPTER_H_
