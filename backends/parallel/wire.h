// Converts between the executor's structs and the messages of control.proto.

#ifndef LORAPLEX_BACKENDS_PARALLEL_WIRE_H_
#define LORAPLEX_BACKENDS_PARALLEL_WIRE_H_

#include "absl/status/statusor.h"
#include "backends/executor_options.h"
#include "backends/parallel/control.pb.h"
#include "engine/executor.h"

namespace loraplex {

// No control message is larger than this. The largest are a hello with its config.json and the plan
// of a very large step.
inline constexpr int kMaxControlBytes = 256 << 20;

// Returns what a node tells the leader about itself. Reads the model's config.json, and samples its
// weights.
absl::StatusOr<control::Hello> MakeHello(const ExecutorOptions& options);

// Returns INVALID_ARGUMENT, naming the difference, unless the two nodes can run as one group.
absl::Status CheckSameSetup(const control::Hello& leader, const control::Hello& worker);

control::Status Encode(const absl::Status& status);
absl::Status Decode(const control::Status& message);

control::Model Encode(const ModelInfo& info);
ModelInfo Decode(const control::Model& message);

control::Load Encode(AdapterHandle handle, const AdapterSource& source);
AdapterSource Decode(const control::Load& message);

// These carry only the fields that the leader compares or adds up. It has the rest from its own
// ranks.
control::Adapter Encode(const AdapterInfo& info);
AdapterInfo Decode(const control::Adapter& message);

control::Plan Encode(const StepPlan& plan);
StepPlan Decode(const control::Plan& message);

// A plan's masks follow it in a message of their own.
control::Masks Encode(const std::vector<TokenMask>& masks);
std::vector<TokenMask> Decode(const control::Masks& message);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_WIRE_H_
