#ifndef LORAPLEX_SERVER_HTTP_READING_JSON_H_
#define LORAPLEX_SERVER_HTTP_READING_JSON_H_

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/http/openai_request.h"
#include "server/ops/memory_budget.h"
#include "server/requests/responder.h"
#include "server/requests/support/generate_options.h"

// These functions translate between gRPC's messages and the JSON of the two routes that read
// prompts: vLLM's /classify and OpenAI's /v1/embeddings.

namespace loraplex {

struct ReadingRequest {
  CallTask task = CallTask::kClassify;
  // This has the model's name and the prompts, so that InJsonTerms() can name their fields.
  Completion inputs;
  // Whether a classifier's `probs` are its logits.
  bool raw_probs = false;
  bool base64 = false;
};

// Parses the body of the route for `task`. The other arguments are those of ParseCompletion().
absl::StatusOr<ReadingRequest> ParseReading(std::string_view body, CallTask task,
                                            std::string_view base_name, MemoryCharge& memory);

GenerateOptions OptionsOf(const ReadingRequest& request);

// Returns the JSON of the answer. `readings` has one for each input.
std::string ReadingAnswerBody(const ReadingRequest& request, std::span<const Reading> readings,
                              std::string_view request_id);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_READING_JSON_H_
