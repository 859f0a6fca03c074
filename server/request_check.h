#ifndef LORAPLEX_SERVER_REQUEST_CHECK_H_
#define LORAPLEX_SERVER_REQUEST_CHECK_H_

// Checks requests against the model and the limits in docs/api.md. An error is INVALID_ARGUMENT and
// starts with the field's path.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/call.h"
#include "loraplex/v1/inference.pb.h"
#include "server/served_model.h"

namespace loraplex {

inline constexpr int kMaxRequestBytes = 16 << 20;

struct CheckedPrompt {
  // All but its adapter.
  SequenceRequest sequence;
  // Empty for the base model. Well formed, but perhaps unknown.
  std::string adapter_id;
  std::vector<std::string> stop_strings;
};

// "prompts[INDEX].FIELD".
std::string PromptField(size_t index, std::string_view field);

absl::Status CheckPromptCount(const v1::GenerateRequest& request);

// Also tokenizes, so it can take long.
absl::StatusOr<CheckedPrompt> CheckPrompt(const v1::GenerateRequest& request, int index,
                                          const ServedModel& model);

absl::Status CheckRequest(const v1::TokenizeRequest& request, const ServedModel& model);
absl::Status CheckRequest(const v1::DetokenizeRequest& request, const ServedModel& model);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUEST_CHECK_H_
