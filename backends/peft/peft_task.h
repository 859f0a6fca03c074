// An adapter that does not generate was trained on a model without the vocabulary's head: on a bare
// one, or on one with a classifier's head in its place.

#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_TASK_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_TASK_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "backends/peft/module_changes.h"
#include "backends/peft/peft_config.h"
#include "backends/peft/peft_tensors.h"
#include "engine/executor.h"

namespace loraplex {

// Returns the config's task if the tensors fit it. If the config names none, the tensors and the
// class of the trained model decide.
absl::StatusOr<AdapterTask> FindTask(const PeftConfig& config, const PeftTensors& tensors);

// Returns a classifier's head as a `weight` [labels, hidden], and its bias, if any, as a `vector`.
// Both are undefined if the file has no such head.
absl::StatusOr<ModuleChange> ReadLabelHead(const PeftTensors& tensors, int64_t hidden,
                                           DigestingReader& reader);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_TASK_H_
