#ifndef LORAPLEX_SERVER_REQUESTS_SUPPORT_TRUNCATION_H_
#define LORAPLEX_SERVER_REQUESTS_SUPPORT_TRUNCATION_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "loraplex/v1/inference.pb.h"
#include "server/requests/support/generate_options.h"
#include "server/text/tokenizer.h"

// These functions cut a prompt down as its Truncation asks. They spare the special tokens that the
// tokenizer has added around a text, because a model that expects them answers badly without.

namespace loraplex {

// Returns whether the prompt is a text or a chat around which the tokenizer adds special tokens.
bool AddsSpecialTokens(const v1::Prompt& prompt);

// Returns the part of a prompt's `tokens` that lies between those special tokens. It is all of them
// if they are too few to hold the special ones. `tokenizer` may be null for a prompt of token ids.
std::span<const int32_t> WithoutAddedTokens(const v1::Prompt& prompt,
                                            std::span<const int32_t> tokens,
                                            const Tokenizer* tokenizer);

// Returns INVALID_ARGUMENT, starting with the field's path, for a length that means nothing.
absl::Status CheckTruncation(const v1::Truncation& truncation);

// Returns what the prompt's checked truncation keeps of its `tokens`, in a context of
// `context_tokens`. If the prompt has any tokens, at least one is kept.
std::vector<int32_t> Truncate(const v1::Prompt& prompt, std::span<const int32_t> tokens,
                              const Tokenizer* tokenizer, int32_t context_tokens,
                              const GenerateOptions& options);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_REQUESTS_SUPPORT_TRUNCATION_H_
