#ifndef LORAPLEX_SERVER_REQUESTS_PROMPT_CHECKS_H_
#define LORAPLEX_SERVER_REQUESTS_PROMPT_CHECKS_H_

// The checks of a request against the model and against the limits in docs/api.md. A prompt is
// checked in two stages: CheckPrompt() before its adapters are read, and CheckTokens() afterwards,
// because an adapter may bring its own tokenizer, template and defaults. The PromptPreparer calls
// both. Every error is INVALID_ARGUMENT, and starts with the path of the field at fault.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/submission.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/support/generate_options.h"
#include "server/requests/support/served_model.h"
#include "server/text/output_decoder.h"

namespace loraplex {

struct NamedAdapter {
  // The id is well formed, but no adapter need have it.
  std::string id;
  float weight = 1;
};

// A prompt that has passed CheckPrompt().
struct CheckedPrompt {
  // The request for the engine. It still lacks its adapters and the fields that CheckTokens()
  // fills.
  SequenceRequest sequence;
  // The adapters that the prompt names, sorted by id. A prompt for the base model has none.
  std::vector<NamedAdapter> adapters;
  std::vector<std::string> stop_strings;
  // Whether the answer is a text of its own, as in a chat, and not a continuation of the prompt's
  // text.
  bool starts_text = false;
  KeptText kept_text;
};

// Returns the path of `field` in prompt `index`.
std::string PromptField(int index, std::string_view field);

// Returns the name of the field that holds the prompt's content.
std::string_view ContentField(const v1::Prompt& prompt);

// Returns the path of the field in which prompt `index` names its adapters, for use in errors.
std::string AdapterField(const v1::GenerateRequest& request, int index);

absl::Status CheckPromptCount(std::string_view field, size_t count);

// Checks what can be checked before the prompt's adapters are read.
absl::StatusOr<CheckedPrompt> CheckPrompt(const v1::GenerateRequest& request, int index,
                                          const ServedModel& model);

// Tokenizes the prompt, and fills the fields of `sequence` that depend on the vocabulary, end
// tokens and defaults of the adapters in `mix`. Tokenizing can take a long time. For a prompt
// of messages, it returns the text that they were rendered as.
absl::StatusOr<std::string> CheckTokens(const v1::GenerateRequest& request, int index,
                                        const AdapterMix& mix, const ServedModel& model,
                                        const GenerateOptions& options, SequenceRequest& sequence);

// Does the same for a prompt that is only read, which may fill the context. It fills only the
// tokens and where the adapters start, and its errors start with the path within the prompt.
absl::Status CheckTokensToRead(const v1::Prompt& prompt, const AdapterMix& mix,
                               const ServedModel& model, SequenceRequest& sequence);

// Returns the tokenizer for prompts that use `mix`, or null if the model has none. Fails if the
// adapters of the mix bring tokenizers that differ.
absl::StatusOr<std::shared_ptr<const Tokenizer>> TokenizerOf(const AdapterMix& mix,
                                                             const ServedModel& model);

// These check a request as far as is possible before its adapters are read, and return those.
absl::StatusOr<std::vector<NamedAdapter>> CheckRequest(const v1::TokenizeRequest& request,
                                                       const ServedModel& model);
absl::StatusOr<std::vector<NamedAdapter>> CheckRequest(const v1::DetokenizeRequest& request,
                                                       const ServedModel& model);

// Returns the tokens that `prompt` would run as, however many they are. The prompt must be that of
// a TokenizeRequest which has passed CheckRequest().
absl::StatusOr<std::vector<int32_t>> TokensOfAnyLength(const v1::Prompt& prompt,
                                                       const AdapterMix& mix,
                                                       const ServedModel& model);

// Returns the memory that CheckTokens() or CheckTokensToRead() takes while it tokenizes `prompt`.
int64_t TokenizingBytes(const v1::Prompt& prompt, const ServedModel& model);

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids,
                           int32_t vocab_size);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_PROMPT_CHECKS_H_
