#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_ADAPTER_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_ADAPTER_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/peft/base_modules.h"
#include "backends/peft/module_changes.h"
#include "engine/executor.h"

namespace loraplex {

// A PeftAdapter is a whole adapter as it was read from its folder, before ranks take their shares.
struct PeftAdapter {
  // What tying makes of a change to the embedding or the head is already spelled out for both.
  ModuleChanges modules;
  // Its embedding and its head have this many rows.
  int64_t tokens = 0;
  std::vector<int32_t> invocation_tokens;
  // This counts the tensors that were passed over, by the tower that they are on.
  std::map<std::string, int> on_towers;
  std::string digest;
  // This is the path or hub id of what it was trained on, and may be empty.
  std::string base_model;
  // OriginalModel sets this if `base_model` is by its name another model than the served one.
  bool names_other_base = false;
  AdapterTask task = AdapterTask::kGenerate;
  // A classifier's head has a `weight` [labels, hidden], and may have a bias as its `vector`.
  ModuleChange label_head;
};

// Reads a PEFT folder. Every tensor and config field is applied, or else the result is an
// INVALID_ARGUMENT that names it.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const AdapterSource& source, const BaseModules& base,
                                            at::ScalarType dtype);

// Returns the refusal of an adapter that needs `bytes`, more than the source allows.
absl::Status OverBudget(int64_t bytes, const AdapterSource& source);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_ADAPTER_H_
