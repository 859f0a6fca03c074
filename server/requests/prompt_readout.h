#ifndef LORAPLEX_SERVER_REQUESTS_PROMPT_READOUT_H_
#define LORAPLEX_SERVER_REQUESTS_PROMPT_READOUT_H_

// The checks that depend on a call's task, and what the engine is to read of a prompt that is
// classified or embedded. The PromptPreparer calls CheckFieldsOfTask() beside CheckPrompt(). Once
// the adapters are read it calls CheckAdaptersOfTask(), and then either CheckTokens() or
// PlanReadout(). An error starts with the path of the field at fault.

#include "absl/status/statusor.h"
#include "engine/submission.h"
#include "loraplex/v1/inference.pb.h"
#include "server/ops/memory_budget.h"
#include "server/requests/support/generate_options.h"
#include "server/requests/support/readings.h"
#include "server/requests/support/served_model.h"

namespace loraplex {

// Refuses the fields of prompt `index` that belong to another task, and bad settings of its own.
absl::Status CheckFieldsOfTask(const v1::GenerateRequest& request, int index, CallTask task,
                               const ServedModel& model);

// Refuses a mix that cannot do `task`, and names the route that fits. The engine relies on this.
absl::Status CheckAdaptersOfTask(const v1::GenerateRequest& request, int index,
                                 const AdapterMix& mix, CallTask task);

// Tokenizes prompt `index` as its adapter's trainer did, and gives `sequence` those tokens and its
// readout. It charges `memory` only while it works.
absl::StatusOr<ReadingPlan> PlanReadout(const v1::GenerateRequest& request, int index,
                                        const AdapterMix& mix, CallTask task,
                                        const ServedModel& model, MemoryCharge& memory,
                                        SequenceRequest& sequence);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_PROMPT_READOUT_H_
