#ifndef LORAPLEX_BACKENDS_MODELS_RANK_LIMITS_H_
#define LORAPLEX_BACKENDS_MODELS_RANK_LIMITS_H_

#include "absl/status/status.h"
#include "backends/executor_options.h"
#include "backends/models/description.h"

namespace loraplex {

// Fails, and names the sizes that can work, if the model cannot be spread over `ranks` in that way.
absl::Status CheckRankLimits(const ModelDescription& model, int ranks, ExpertPlacement placement);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_RANK_LIMITS_H_
