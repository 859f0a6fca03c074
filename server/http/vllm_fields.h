#ifndef LORAPLEX_SERVER_HTTP_VLLM_FIELDS_H_
#define LORAPLEX_SERVER_HTTP_VLLM_FIELDS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loraplex/v1/inference.pb.h"
#include "server/http/json_fields.h"

// These functions read the members of a request that choose its adapters, and those that vLLM has
// added to OpenAI's API. They record their errors in `fields`.

namespace loraplex {

// Reads `model`, and the mix in `adapters`. Returns the model's name as the client wrote it, or
// `base_name` if there is none.
std::string ReadModel(JsonFields& fields, std::string_view base_name, v1::Prompt& prompt);

// Returns NOT_FOUND if `model` is not `base_name`, and is a name that no adapter can have.
absl::Status CheckModelName(std::string_view model, std::string_view base_name);

// Reads how a long prompt is cut. It loses its `default_side`, unless the request names a side.
void ReadTruncation(JsonFields& fields, const char* default_side, v1::Prompt& prompt);

// Does that for a prompt to continue, and reads what the answer's text keeps.
void ReadTextOptions(JsonFields& fields, v1::Prompt& prompt);

// Reads `prompt_logprobs`, and returns whether the client asks for them.
bool ReadPromptLogprobs(JsonFields& fields, bool stream, v1::Sampling& sampling);

// Returns the member `priority`, rounded, or 0 if it is no number. It changes no answer, so no
// value is refused.
int64_t ReadPriority(JsonFields& fields);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_VLLM_FIELDS_H_
