#include "server/request_check.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr int kMaxPrompts = 1024;
constexpr int kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr int kMaxStopTokens = 256;
constexpr int kMaxTopLogprobs = 20;
constexpr size_t kMaxTokenizeBytes = 4 << 20;
constexpr int kMaxDetokenizeTokens = 1 << 20;
// Below it, sampling differs from greedy only on exact ties, and scaled logits could overflow.
constexpr float kLeastTemperature = 1e-20F;

// Refuses NaN too.
template <typename Number>
absl::Status CheckRange(std::string_view field, Number value, Number low, Number high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return Invalid(field, ": must be from ", low, " to ", high, ", not ", value);
}

absl::Status CheckCount(std::string_view field, size_t count, size_t limit, std::string_view unit) {
  if (count <= limit) return absl::OkStatus();
  return Invalid(field, ": ", count, " ", unit, " are over the limit of ", limit);
}

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids,
                           const ServedModel& model) {
  const int32_t vocab_size = model.executor->info().vocab_size;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] >= 0 && ids[i] < vocab_size) continue;
    return Invalid(field, ": token id ", ids[i], " at position ", i,
                   " is outside the vocabulary of ", vocab_size, " tokens");
  }
  return absl::OkStatus();
}

absl::Status CheckHasTokenizer(std::string_view field, const ServedModel& model) {
  if (model.tokenizer) return absl::OkStatus();
  return Invalid(field, ": the model has no tokenizer, and serves only token ids");
}

absl::StatusOr<std::vector<int32_t>> PromptTokens(const v1::Prompt& prompt,
                                                  const ServedModel& model) {
  const std::string& text = prompt.text();
  if (text.empty() && prompt.token_ids().empty()) {
    return Invalid("token_ids: the prompt is empty; give token_ids or text");
  }
  if (!text.empty() && !prompt.token_ids().empty()) {
    return Invalid("text: give token_ids or text, not both");
  }
  const int32_t context = model.engine.max_context_tokens();
  const std::string_view field = text.empty() ? "token_ids" : "text";
  std::vector<int32_t> tokens(prompt.token_ids().begin(), prompt.token_ids().end());
  if (!text.empty()) {
    RETURN_IF_ERROR(CheckHasTokenizer(field, model));
    if (std::ssize(text) > model.tokenizer->MaxTextBytes(context)) {
      return Invalid("text: ", text.size(), " bytes are too long for the context of ", context,
                     " tokens");
    }
    auto encoded = model.tokenizer->Encode(text, /*add_special_tokens=*/true);
    RETURN_IF_ERROR(WithContext(encoded.status(), field));
    tokens = *std::move(encoded);
    if (tokens.empty()) return Invalid("text: the prompt is empty once tokenized");
  }
  if (std::ssize(tokens) >= context) {
    return Invalid(field, ": ", tokens.size(), " tokens are too long for the context of ", context,
                   " tokens, which must hold the output too");
  }
  RETURN_IF_ERROR(CheckTokenIds(field, tokens, model));
  return tokens;
}

absl::StatusOr<int32_t> MaxTokens(const v1::Sampling& sampling, int32_t prompt_tokens,
                                  int32_t context) {
  const int32_t max_tokens = sampling.max_tokens();
  if (max_tokens < 0) return Invalid("sampling.max_tokens: must be 0 or more, not ", max_tokens);
  if (max_tokens > context - prompt_tokens) {
    return Invalid("sampling.max_tokens: ", max_tokens, " new tokens after a prompt of ",
                   prompt_tokens, " exceed the context of ", context, " tokens");
  }
  return max_tokens > 0 ? max_tokens : context - prompt_tokens;
}

absl::StatusOr<SamplingParams> CheckFilters(const v1::Sampling& sampling, int32_t vocab_size) {
  const float temperature = sampling.has_temperature() ? sampling.temperature() : 1;
  if (!std::isfinite(temperature) || temperature < 0) {
    return Invalid("sampling.temperature: must be finite and 0 or more, not ", temperature);
  }
  if (sampling.top_k() < 0) {
    return Invalid("sampling.top_k: must be 0 (off) or more, not ", sampling.top_k());
  }
  RETURN_IF_ERROR(CheckRange("sampling.top_p", sampling.top_p(), 0.0F, 1.0F));
  RETURN_IF_ERROR(CheckRange("sampling.min_p", sampling.min_p(), 0.0F, 1.0F));
  thread_local absl::BitGen random;
  return SamplingParams{
      .temperature = temperature < kLeastTemperature ? 0 : temperature,
      .top_k = sampling.top_k() < vocab_size ? sampling.top_k() : 0,
      .top_p = sampling.top_p() > 0 ? sampling.top_p() : 1,
      .min_p = sampling.min_p(),
      .seed = sampling.has_seed() ? sampling.seed() : absl::Uniform<uint64_t>(random),
  };
}

absl::StatusOr<std::vector<std::string>> StopStrings(const v1::Sampling& sampling,
                                                     const ServedModel& model) {
  RETURN_IF_ERROR(CheckCount("sampling.stop", sampling.stop_size(), kMaxStopStrings, "strings"));
  for (int i = 0; i < sampling.stop_size(); ++i) {
    const std::string field = absl::StrCat("sampling.stop[", i, "]");
    if (sampling.stop(i).empty()) return Invalid(field, ": is empty");
    RETURN_IF_ERROR(CheckCount(field, sampling.stop(i).size(), kMaxStopBytes, "bytes"));
    RETURN_IF_ERROR(CheckHasTokenizer(field, model));
  }
  return std::vector<std::string>(sampling.stop().begin(), sampling.stop().end());
}

absl::StatusOr<std::vector<int32_t>> StopTokens(const v1::Sampling& sampling,
                                                const ServedModel& model) {
  constexpr std::string_view kField = "sampling.stop_token_ids";
  RETURN_IF_ERROR(CheckCount(kField, sampling.stop_token_ids_size(), kMaxStopTokens, "ids"));
  std::vector<int32_t> tokens(sampling.stop_token_ids().begin(), sampling.stop_token_ids().end());
  RETURN_IF_ERROR(CheckTokenIds(kField, tokens, model));
  if (!sampling.ignore_eos()) {
    const std::vector<int32_t>& eos = model.executor->info().eos_token_ids;
    tokens.insert(tokens.end(), eos.begin(), eos.end());
  }
  return tokens;
}

absl::StatusOr<CheckedPrompt> CheckFields(const v1::Prompt& prompt, const ServedModel& model) {
  const v1::Sampling& sampling = prompt.sampling();
  const int32_t vocab_size = model.executor->info().vocab_size;
  if (!prompt.adapter_id().empty()) {
    RETURN_IF_ERROR(WithContext(CheckAdapterId(prompt.adapter_id()), "adapter_id"));
  }
  RETURN_IF_ERROR(CheckRange("sampling.top_logprobs", sampling.top_logprobs(), 0,
                             std::min(kMaxTopLogprobs, vocab_size)));
  CheckedPrompt checked{.adapter_id = prompt.adapter_id()};
  SequenceRequest& sequence = checked.sequence;
  sequence.logprobs = sampling.logprobs();
  sequence.top_logprobs = sampling.top_logprobs();
  sequence.prompt_logprobs = sampling.prompt_logprobs();
  ASSIGN_OR_RETURN(sequence.sampling, CheckFilters(sampling, vocab_size));
  ASSIGN_OR_RETURN(sequence.stop_tokens, StopTokens(sampling, model));
  ASSIGN_OR_RETURN(checked.stop_strings, StopStrings(sampling, model));
  ASSIGN_OR_RETURN(sequence.prompt, PromptTokens(prompt, model));
  ASSIGN_OR_RETURN(sequence.max_tokens,
                   MaxTokens(sampling, static_cast<int32_t>(sequence.prompt.size()),
                             model.engine.max_context_tokens()));
  return checked;
}

}  // namespace

std::string PromptField(size_t index, std::string_view field) {
  return absl::StrCat("prompts[", index, "].", field);
}

absl::Status CheckPromptCount(const v1::GenerateRequest& request) {
  if (request.prompts().empty()) return Invalid("prompts: is empty");
  return CheckCount("prompts", request.prompts_size(), kMaxPrompts, "prompts");
}

absl::StatusOr<CheckedPrompt> CheckPrompt(const v1::GenerateRequest& request, int index,
                                          const ServedModel& model) {
  absl::StatusOr<CheckedPrompt> checked = CheckFields(request.prompts(index), model);
  if (checked.ok()) return checked;
  return Invalid(PromptField(index, checked.status().message()));
}

absl::Status CheckRequest(const v1::TokenizeRequest& request, const ServedModel& model) {
  RETURN_IF_ERROR(CheckHasTokenizer("text", model));
  return CheckCount("text", request.text().size(), kMaxTokenizeBytes, "bytes");
}

absl::Status CheckRequest(const v1::DetokenizeRequest& request, const ServedModel& model) {
  RETURN_IF_ERROR(CheckHasTokenizer("token_ids", model));
  RETURN_IF_ERROR(CheckCount("token_ids", request.token_ids_size(), kMaxDetokenizeTokens, "ids"));
  return CheckTokenIds("token_ids", request.token_ids(), model);
}

}  // namespace loraplex
