// The flags with which `generate` and `classify` say what their prompts are.

#ifndef LORAPLEX_CLI_PROMPT_FLAGS_H_
#define LORAPLEX_CLI_PROMPT_FLAGS_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "loraplex/v1/inference.pb.h"

ABSL_DECLARE_FLAG(bool, chat);
ABSL_DECLARE_FLAG(std::string, system);
ABSL_DECLARE_FLAG(std::vector<std::string>, token_ids);

namespace loraplex {

// Appends the token ids that `flag` lists to `ids`.
absl::Status ReadIds(const absl::Flag<std::vector<std::string>>& flag,
                     google::protobuf::RepeatedField<int32_t>& ids);

// Returns a prompt for each of `texts`, or else the one of --token_ids. There is at least one.
absl::StatusOr<std::vector<v1::Prompt>> PromptsFromFlags(std::span<const std::string_view> texts);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_PROMPT_FLAGS_H_
