#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_TOOL_CHECKS_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_TOOL_CHECKS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/ordered_json.h"
#include "loraplex/v1/inference.pb.h"

// The checks of a prompt's tools, and of the calls in its messages. Every error is
// INVALID_ARGUMENT, and starts with the path of the field within the prompt.

namespace loraplex {

struct Tool {
  // The tool as the client wrote it, which is what the chat template gets.
  OrderedJson definition;
  std::string name;
  bool is_strict = false;
  // Whether ChatSettings.allowed_tools lets the model call it.
  bool is_allowed = true;

  // Returns the JSON Schema of its arguments, or null if it has none.
  const OrderedJson& parameters() const {
    return Member(Member(definition, "function"), "parameters");
  }
};

// Parses the tools of `chat`, and checks the settings that choose among them.
absl::StatusOr<std::vector<Tool>> CheckTools(const v1::ChatSettings& chat);

// Returns the calls of message `index` as a chat template expects them, with their arguments as
// objects. The result is null if there are none.
absl::StatusOr<OrderedJson> CheckToolCalls(const v1::Prompt& prompt, int index);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_TOOL_CHECKS_H_
