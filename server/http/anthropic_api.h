#ifndef LORAPLEX_SERVER_HTTP_ANTHROPIC_API_H_
#define LORAPLEX_SERVER_HTTP_ANTHROPIC_API_H_

#include <string>

#include "absl/status/status.h"
#include "server/http/translated_api.h"

namespace loraplex {

// Anthropic's /v1/messages.
const TranslatedApi& AnthropicApi();

// Returns Anthropic's error object.
std::string AnthropicErrorBody(const absl::Status& status);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_ANTHROPIC_API_H_
