#ifndef LORAPLEX_SERVER_HTTP_RESPONSES_API_H_
#define LORAPLEX_SERVER_HTTP_RESPONSES_API_H_

#include "server/http/translated_api.h"

namespace loraplex {

// OpenAI's /v1/responses, without stored state.
const TranslatedApi& ResponsesApi();

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_RESPONSES_API_H_
