#ifndef LORAPLEX_SERVER_HTTP_TOOL_FIELDS_H_
#define LORAPLEX_SERVER_HTTP_TOOL_FIELDS_H_

#include "loraplex/v1/inference.pb.h"
#include "server/http/json_fields.h"

// These functions read the members of a chat completion that concern tools and reasoning. They
// record their errors in `fields`.

namespace loraplex {

// Reads `tools`, `tool_choice` and `parallel_tool_calls`.
void ReadTools(JsonFields& fields, v1::ChatSettings& chat);

// Most templates know no effort, and only one of these variables to switch reasoning on and off.
inline constexpr const char* kReasoningSwitches[] = {"enable_thinking", "thinking"};

// Reads `reasoning_effort` into the template's variables, unless they have that setting already.
void ReadReasoningEffort(JsonFields& fields, v1::ChatSettings& chat);

// Reads a message's calls, the id of the call that it answers, and its reasoning.
void ReadToolHistory(JsonFields& fields, v1::ChatMessage& message);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_TOOL_FIELDS_H_
