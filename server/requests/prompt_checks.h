#ifndef LORAPLEX_SERVER_REQUESTS_PROMPT_CHECKS_H_
#define LORAPLEX_SERVER_REQUESTS_PROMPT_CHECKS_H_

// Checks requests against the model and the limits in docs/api.md. An error is INVALID_ARGUMENT and
// starts with the field's path.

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

namespace loraplex {

struct NamedAdapter {
  // Well formed, but perhaps unknown.
  std::string id;
  float weight = 1;
};

struct CheckedPrompt {
  // All but its adapters, and what CheckTokens() fills.
  SequenceRequest sequence;
  // Sorted by id. None for the base model.
  std::vector<NamedAdapter> adapters;
  std::vector<std::string> stop_strings;
  // Whether its answer is a text of its own, as in a chat, and does not continue the prompt's.
  bool starts_text = false;
};

// The path of the field in which a prompt names its adapters.
std::string AdapterField(const v1::GenerateRequest& request, int index);

absl::Status CheckPromptCount(std::string_view field, size_t count);

// Checks what can be checked before the prompt's adapters are read.
absl::StatusOr<CheckedPrompt> CheckPrompt(const v1::GenerateRequest& request, int index,
                                          const ServedModel& model);

// Fills the fields of `sequence` that depend on its adapters: their vocabulary, end tokens and
// defaults. It tokenizes, so it can take long.
absl::Status CheckTokens(const v1::GenerateRequest& request, int index, const AdapterMix& mix,
                         const ServedModel& model, const GenerateOptions& options,
                         SequenceRequest& sequence);

// Null if the model has none. Fails if adapters of the mix have different ones of their own.
absl::StatusOr<std::shared_ptr<const Tokenizer>> TokenizerOf(const AdapterMix& mix,
                                                             const ServedModel& model);

// As far as that can be done before the adapter is read.
absl::Status CheckRequest(const v1::TokenizeRequest& request, const ServedModel& model);
absl::Status CheckRequest(const v1::DetokenizeRequest& request, const ServedModel& model);

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids,
                           int32_t vocab_size);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_PROMPT_CHECKS_H_
