#ifndef LORAPLEX_SERVER_HTTP_OPENAI_RESPONSE_H_
#define LORAPLEX_SERVER_HTTP_OPENAI_RESPONSE_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "loraplex/v1/adapters.pb.h"
#include "loraplex/v1/inference.pb.h"
#include "server/http/collector.h"
#include "server/http/openai_request.h"

// The JSON that the HTTP API answers with.

namespace loraplex {

int HttpStatusOf(absl::StatusCode code);

// OpenAI's error object. Its `param` is the field that the message starts with, if any.
std::string ErrorBody(const absl::Status& status);

// What /v1/models says of the base model, or of `adapter` unless that is null.
std::string ModelCard(const ServedModel& model, const v1::Adapter* adapter, int64_t created);

// Turns a generation's outputs into one answer, or into server-sent events. Not thread-safe.
class CompletionWriter {
 public:
  // `completion` and `prompts` must outlive the writer.
  CompletionWriter(const Completion& completion, const std::vector<PromptTokens>& prompts,
                   std::string_view request_id);

  // Takes outputs. For a stream, returns their events, which may be none.
  std::string Add(const v1::GenerateStreamResponse& message);

  // The events that end a stream: its usage or its error, and [DONE].
  std::string LastEvents(const absl::Status& outcome) const;

  // The body of an answer that is not streamed, once every output has been added.
  std::string Whole();

 private:
  struct Choice {
    // What is not written yet.
    v1::Output pending;
    bool started = false;
    // The characters of its tokens so far, after those of the prompt.
    int64_t offset = 0;
  };

  // Appends what is pending of a choice to `text`, as a JSON object.
  void TakeChoice(int32_t index, std::string& text);
  // Returns what follows the choices of the answer or of an event.
  std::string Tail(bool with_usage) const;

  const Completion& completion_;
  const std::vector<PromptTokens>& prompts_;
  // What the answer and every event start with, up to their choices.
  std::string head_;
  std::vector<Choice> choices_;
  TokenCounts counts_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_OPENAI_RESPONSE_H_
