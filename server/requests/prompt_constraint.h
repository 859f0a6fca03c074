#ifndef LORAPLEX_SERVER_REQUESTS_PROMPT_CONSTRAINT_H_
#define LORAPLEX_SERVER_REQUESTS_PROMPT_CONSTRAINT_H_

// What limits the tokens of a prompt's answer: its constraint, and `min_tokens`. The PromptPreparer
// calls FindConstraint() after CheckTokens(), gets the grammar from the model's cache, and calls
// Constrain() each time that it hands the prompt over.

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/submission.h"
#include "loraplex/v1/inference.pb.h"
#include "server/ops/memory_budget.h"
#include "server/requests/support/answer_reader.h"
#include "server/requests/support/generate_options.h"
#include "server/requests/support/served_model.h"
#include "server/text/grammar/grammar_cache.h"

namespace loraplex {

struct PromptConstraint {
  GrammarCache::Request request;
  // An error about the constraint starts with this, and goes on with the name of its kind.
  std::string field_prefix;
  // This is null until the constraint has been compiled.
  std::shared_ptr<const Grammar> grammar;
};

// Returns the constraint of prompt `index`, which is its own or else its adapters' default, joined
// with what its tools and the model's reasoning need. Returns nothing if the answer is free text.
// `reading` is set to how that answer is parsed. `sequence` has passed CheckTokens() for `mix`,
// which returned `chat_text`. Errors are INVALID_ARGUMENT, and include those of `min_tokens`.
absl::StatusOr<std::optional<PromptConstraint>> FindConstraint(
    const v1::GenerateRequest& request, int index, const AdapterMix& mix, const ServedModel& model,
    const GenerateOptions& options, const SequenceRequest& sequence, std::string_view chat_text,
    AnswerReading& reading);

// Gives `sequence`, which has its adapters, the engine's constraint for `min_tokens` and for a
// compiled `constraint`. The state of a grammar is charged to `memory` as it grows.
void Constrain(const v1::Sampling& sampling, const std::optional<PromptConstraint>& constraint,
               const ServedModel& model, const std::shared_ptr<MemoryCharge>& memory,
               SequenceRequest& sequence);

// Returns the memory that the masks of a prompt take, beyond the state of its grammar.
int64_t MaskBytes(const v1::Sampling& sampling, const std::optional<PromptConstraint>& constraint,
                  int32_t vocab_size, int32_t speculative_tokens);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_PROMPT_CONSTRAINT_H_
