#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_CHAT_PROMPT_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_CHAT_PROMPT_H_

#include <string>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_mix.h"
#include "loraplex/v1/inference.pb.h"
#include "server/text/model_text.h"

namespace loraplex {

// Renders a prompt's messages as text. It uses the chat template of the adapters in `mix`, or
// `base` if they have none. An error is INVALID_ARGUMENT, starts with the path of the field at
// fault, and may quote the messages.
absl::StatusOr<std::string> RenderChat(const v1::Prompt& prompt, const AdapterMix& mix,
                                       const FoundTemplate& base);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_CHAT_PROMPT_H_
