#include "server/requests/support/truncation.h"

#include <algorithm>

#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr int32_t kAsManyAsFit = -1;

size_t KeptTokens(const v1::Prompt& prompt, int32_t context_tokens,
                  const GenerateOptions& options) {
  if (prompt.truncation().max_tokens() != kAsManyAsFit) return prompt.truncation().max_tokens();
  int64_t output = prompt.sampling().max_tokens();
  // A default that means the rest of the context asks only for the first token.
  if (output <= 0) {
    output = options.default_max_tokens < context_tokens ? options.default_max_tokens : 1;
  }
  return std::max<int64_t>(1, context_tokens - output + options.prompt_only);
}

}  // namespace

bool AddsSpecialTokens(const v1::Prompt& prompt) {
  if (!prompt.token_ids().empty()) return false;
  return prompt.has_add_special_tokens() ? prompt.add_special_tokens() : prompt.messages().empty();
}

std::span<const int32_t> WithoutAddedTokens(const v1::Prompt& prompt,
                                            std::span<const int32_t> tokens,
                                            const Tokenizer* tokenizer) {
  if (!AddsSpecialTokens(prompt)) return tokens;
  const size_t added = tokenizer->added_before() + tokenizer->added_after();
  if (tokens.size() < added) return tokens;
  return tokens.subspan(tokenizer->added_before(), tokens.size() - added);
}

absl::Status CheckTruncation(const v1::Truncation& truncation) {
  const int32_t tokens = truncation.max_tokens();
  if (tokens > 0 || tokens == kAsManyAsFit) return absl::OkStatus();
  return Invalid("truncation.max_tokens: must be 1 or more, or -1 for as many as fit, not ",
                 tokens);
}

std::vector<int32_t> Truncate(const v1::Prompt& prompt, std::span<const int32_t> tokens,
                              const Tokenizer* tokenizer, int32_t context_tokens,
                              const GenerateOptions& options) {
  const size_t length = std::min(tokens.size(), KeptTokens(prompt, context_tokens, options));
  const size_t excess = tokens.size() - length;
  std::span<const int32_t> cuttable = WithoutAddedTokens(prompt, tokens, tokenizer);
  if (cuttable.size() < excess) cuttable = tokens;
  const std::span<const int32_t> cut =
      prompt.truncation().keep_start() ? cuttable.last(excess) : cuttable.first(excess);
  std::vector<int32_t> kept(tokens.data(), cut.data());
  kept.insert(kept.end(), cut.data() + excess, tokens.data() + tokens.size());
  return kept;
}

}  // namespace loraplex
