#include "server/requests/prompt_checks.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <optional>
#include <span>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "server/requests/support/chat_prompt.h"
#include "server/requests/support/memory_costs.h"
#include "server/requests/support/truncation.h"

namespace loraplex {
namespace {

constexpr int kMaxMessages = 4096;
constexpr int kMaxContentParts = 16384;
constexpr int kMaxTemplateVariables = 64;
constexpr int kMaxBiasedTokens = 1024;
constexpr int kMaxMixedAdapters = 16;
constexpr size_t kMaxSaltBytes = 256;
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

absl::Status CheckHasTokenizer(std::string_view field, const ServedModel& model) {
  if (model.text.tokenizer) return absl::OkStatus();
  return Invalid(field, ": the model has no tokenizer, and serves only token ids");
}

// An empty text can be told from none only by a field that goes with text.
bool HasText(const v1::Prompt& prompt) {
  return !prompt.text().empty() ||
         (prompt.add_special_tokens() && prompt.token_ids().empty() && prompt.messages().empty());
}

absl::Status CheckMessage(const v1::ChatMessage& message) {
  if (message.role().empty()) return Invalid("role: is empty");
  for (int i = 0; i < message.parts_size(); ++i) {
    if (const std::string& type = message.parts(i).type(); type != "text") {
      return Invalid("parts[", i, "].type: only text is supported, not ", InQuotes(type));
    }
  }
  if (message.content().empty() || message.parts().empty()) return absl::OkStatus();
  return Invalid("parts: give content or parts, not both");
}

absl::Status CheckContent(const v1::Prompt& prompt, const ServedModel& model) {
  const std::string_view field = ContentField(prompt);
  const int given = !prompt.token_ids().empty() + HasText(prompt) + !prompt.messages().empty();
  if (given == 0)
    return Invalid("token_ids: the prompt is empty; give token_ids, text or messages");
  if (given > 1) return Invalid(field, ": give token_ids or text or messages, and only one");
  if (prompt.has_chat() && prompt.messages().empty()) return Invalid("chat: goes with messages");
  RETURN_IF_ERROR(CheckCount(field, prompt.messages_size(), kMaxMessages, "messages"));
  RETURN_IF_ERROR(CheckCount("chat.variables", prompt.chat().variables_size(),
                             kMaxTemplateVariables, "variables"));
  size_t parts = 0;
  for (int i = 0; i < prompt.messages_size(); ++i) {
    const absl::Status status = CheckMessage(prompt.messages(i));
    if (!status.ok()) return Invalid("messages[", i, "].", status.message());
    parts += prompt.messages(i).parts_size();
  }
  RETURN_IF_ERROR(CheckCount(field, parts, kMaxContentParts, "parts"));
  return prompt.token_ids().empty() ? CheckHasTokenizer(field, model) : absl::OkStatus();
}

absl::StatusOr<std::vector<NamedAdapter>> NamedAdapters(const v1::Prompt& prompt) {
  std::vector<NamedAdapter> named;
  if (!prompt.adapter_id().empty()) {
    if (!prompt.adapters().empty())
      return Invalid("adapters: give adapter_id or adapters, not both");
    RETURN_IF_ERROR(WithContext(CheckAdapterId(prompt.adapter_id()), "adapter_id"));
    named.push_back({prompt.adapter_id()});
  }
  RETURN_IF_ERROR(CheckCount("adapters", prompt.adapters_size(), kMaxMixedAdapters, "adapters"));
  for (const v1::WeightedAdapter& part : prompt.adapters()) {
    const std::string field = absl::StrCat("adapters[", named.size(), "].");
    RETURN_IF_ERROR(WithContext(CheckAdapterId(part.adapter_id()), field + "adapter_id"));
    if (std::ranges::count(named, part.adapter_id(), &NamedAdapter::id) > 0) {
      return Invalid(field, "adapter_id: ", DescribeAdapter(part.adapter_id()), " is named twice");
    }
    const float weight = part.has_weight() ? part.weight() : 1;
    if (!std::isfinite(weight)) return Invalid(field, "weight: must be finite, not ", weight);
    named.push_back({part.adapter_id(), weight});
  }
  std::ranges::sort(named, {}, &NamedAdapter::id);
  return named;
}

// Clients such as LiteLLM and LangChain tell an overflow by these very words.
absl::Status TooLong(std::string_view field, std::string_view size, const ServedModel& model) {
  const int32_t context = model.engine.max_context_tokens();
  const int32_t positions = model.executor->info().max_positions;
  return Invalid(field, ": the prompt is too long: ", size,
                 ", and this model's maximum context length is ", context, " tokens",
                 context < positions ? absl::StrCat("; with more ", model.ContextLimit(),
                                                    " it is up to ", positions)
                                     : "");
}

// A longer text is refused unread.
int64_t MaxTextBytes(const v1::Prompt& prompt, const Tokenizer& tokenizer,
                     const ServedModel& model) {
  if (prompt.has_truncation()) return kMaxTokenizeBytes;
  return tokenizer.MaxTextBytes(model.engine.max_context_tokens());
}

// `must_fit` says whether the prompt is to run, so that a text too long for that need not be read.
// The text of messages is left in `rendered`.
absl::StatusOr<std::vector<int32_t>> PromptTokens(const v1::Prompt& prompt, const AdapterMix& mix,
                                                  const ServedModel& model, std::string& rendered,
                                                  bool must_fit = true) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tokenizer> tokenizer, TokenizerOf(mix, model));
  const std::string_view field = ContentField(prompt);
  std::vector<int32_t> tokens(prompt.token_ids().begin(), prompt.token_ids().end());
  if (tokens.empty()) {
    const bool is_chat = !prompt.messages().empty();
    if (is_chat) {
      ASSIGN_OR_RETURN(rendered, RenderChat(prompt, mix, model.text.chat_template));
    }
    const std::string& text = is_chat ? rendered : prompt.text();
    if (!must_fit || prompt.has_truncation()) {
      RETURN_IF_ERROR(CheckCount(field, text.size(), kMaxTokenizeBytes, "bytes"));
    } else if (std::ssize(text) > MaxTextBytes(prompt, *tokenizer, model)) {
      return TooLong(field, absl::StrCat("it has ", text.size(), " bytes"), model);
    }
    auto encoded = tokenizer->Encode(text, AddsSpecialTokens(prompt));
    RETURN_IF_ERROR(WithContext(encoded.status(), field));
    tokens = *std::move(encoded);
    if (tokens.empty() && must_fit) return Invalid(field, ": the prompt is empty once tokenized");
  }
  return tokens;
}

absl::Status TruncateIfAsked(const v1::Prompt& prompt, const AdapterMix& mix,
                             const ServedModel& model, const GenerateOptions& options,
                             std::vector<int32_t>& tokens) {
  if (!prompt.has_truncation()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tokenizer> tokenizer, TokenizerOf(mix, model));
  tokens = Truncate(prompt, tokens, tokenizer.get(), model.engine.max_context_tokens(), options);
  return absl::OkStatus();
}

// The request's own value, or else that of the adapters' generation_config.json, or else that of
// the model's, or else `fallback`.
template <typename T>
absl::StatusOr<T> Settle(std::string_view field, bool is_given, T given,
                         std::optional<T> SamplingDefaults::* member, T fallback,
                         const AdapterMix& mix, const ServedModel& model) {
  if (is_given) return given;
  std::optional<T> chosen;
  for (const auto& [version, weight] : mix) {
    const std::optional<T>& own = AdapterTexts::Of(*version).generation.defaults.*member;
    if (own && chosen && *own != *chosen) {
      return Invalid("sampling.", field, ": is needed, since the mix's adapters differ in their ",
                     kGenerationConfigFile);
    }
    if (own) chosen = own;
  }
  return chosen.value_or((model.text.generation.defaults.*member).value_or(fallback));
}

absl::StatusOr<int32_t> MaxTokens(const v1::Prompt& prompt, int64_t prompt_tokens,
                                  const AdapterMix& mix, const ServedModel& model,
                                  const GenerateOptions& options) {
  const int32_t given = prompt.sampling().max_tokens();
  const int64_t room = model.engine.max_context_tokens() - prompt_tokens + options.prompt_only;
  if (room < 1) {
    return TooLong(ContentField(prompt),
                   absl::StrCat("it has ", prompt_tokens, " tokens before any output"), model);
  }
  if (given < 0) return Invalid("sampling.max_tokens: must be 0 or more, not ", given);
  if (given > room) {
    return TooLong("sampling.max_tokens",
                   absl::StrCat("it has ", prompt_tokens, " tokens before ", given, " new ones"),
                   model);
  }
  ASSIGN_OR_RETURN(const int32_t wanted,
                   Settle("max_tokens", given > 0, given, &SamplingDefaults::max_tokens,
                          options.default_max_tokens, mix, model));
  return static_cast<int32_t>(std::min<int64_t>(wanted, room));
}

absl::Status CheckFilters(const v1::Sampling& sampling) {
  if (const float given = sampling.temperature(); !std::isfinite(given) || given < 0) {
    return Invalid("sampling.temperature: must be finite and 0 or more, not ", given);
  }
  if (sampling.top_k() < -1) {
    return Invalid("sampling.top_k: must be -1 (off) or more, not ", sampling.top_k());
  }
  RETURN_IF_ERROR(CheckRange("sampling.top_p", sampling.top_p(), 0.0F, 1.0F));
  if (sampling.min_p() == -1) return absl::OkStatus();
  return CheckRange("sampling.min_p", sampling.min_p(), 0.0F, 1.0F);
}

absl::Status CheckPenalties(const v1::Sampling& sampling) {
  if (sampling.has_repetition_penalty()) {
    RETURN_IF_ERROR(
        CheckRange("sampling.repetition_penalty", sampling.repetition_penalty(), 0.01F, 100.0F));
  }
  RETURN_IF_ERROR(
      CheckRange("sampling.presence_penalty", sampling.presence_penalty(), -2.0F, 2.0F));
  return CheckRange("sampling.frequency_penalty", sampling.frequency_penalty(), -2.0F, 2.0F);
}

absl::StatusOr<SamplingParams> SamplingOf(const v1::Sampling& given, const AdapterMix& mix,
                                          const ServedModel& model) {
  using Defaults = SamplingDefaults;
  thread_local absl::BitGen random;
  SamplingParams params{
      .seed = given.has_seed() ? given.seed() : absl::Uniform<uint64_t>(random),
      .presence_penalty = given.presence_penalty(),
      .frequency_penalty = given.frequency_penalty(),
  };
  ASSIGN_OR_RETURN(
      params.repetition_penalty,
      Settle("repetition_penalty", given.has_repetition_penalty(), given.repetition_penalty(),
             &Defaults::repetition_penalty, 1.0F, mix, model));
  ASSIGN_OR_RETURN(const float temperature,
                   Settle("temperature", given.has_temperature(), given.temperature(),
                          &Defaults::temperature, 1.0F, mix, model));
  if (temperature < kLeastTemperature) return params;
  ASSIGN_OR_RETURN(const int32_t top_k, Settle("top_k", given.top_k() != 0, given.top_k(),
                                               &Defaults::top_k, 0, mix, model));
  ASSIGN_OR_RETURN(const float top_p, Settle("top_p", given.top_p() != 0, given.top_p(),
                                             &Defaults::top_p, 1.0F, mix, model));
  ASSIGN_OR_RETURN(const float min_p, Settle("min_p", given.min_p() != 0, given.min_p(),
                                             &Defaults::min_p, 0.0F, mix, model));
  params.temperature = temperature;
  params.top_k = top_k > 0 && top_k < VocabSize(mix, model.executor->info()) ? top_k : 0;
  // A file's 0 keeps the likeliest token.
  params.top_p = std::max(top_p, std::numeric_limits<float>::min());
  params.min_p = std::max(min_p, 0.0F);
  return params;
}

absl::StatusOr<std::vector<std::pair<int32_t, float>>> LogitBias(const v1::Sampling& sampling,
                                                                 int32_t vocab_size) {
  constexpr std::string_view kField = "sampling.logit_bias";
  RETURN_IF_ERROR(CheckCount(kField, sampling.logit_bias_size(), kMaxBiasedTokens, "ids"));
  std::vector<std::pair<int32_t, float>> biases;
  for (const auto& [token, bias] : sampling.logit_bias()) {
    if (token < 0 || token >= vocab_size) {
      return Invalid(kField, ": token id ", token, " is outside the vocabulary of ", vocab_size,
                     " tokens");
    }
    RETURN_IF_ERROR(CheckRange(kField, bias, -100.0F, 100.0F));
    biases.emplace_back(token, bias);
  }
  return biases;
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

absl::StatusOr<std::vector<int32_t>> StopTokens(const v1::Sampling& sampling, int32_t vocab_size,
                                                const AdapterMix& mix, const ServedModel& model) {
  constexpr std::string_view kField = "sampling.stop_token_ids";
  RETURN_IF_ERROR(CheckCount(kField, sampling.stop_token_ids_size(), kMaxStopTokens, "ids"));
  std::vector<int32_t> tokens(sampling.stop_token_ids().begin(), sampling.stop_token_ids().end());
  RETURN_IF_ERROR(CheckTokenIds(kField, tokens, vocab_size));
  if (sampling.ignore_eos()) return tokens;
  std::ranges::copy(model.EndTokens(mix), std::back_inserter(tokens));
  return tokens;
}

absl::StatusOr<CheckedPrompt> CheckFields(const v1::Prompt& prompt, const ServedModel& model) {
  const v1::Sampling& sampling = prompt.sampling();
  CheckedPrompt checked;
  ASSIGN_OR_RETURN(checked.adapters, NamedAdapters(prompt));
  RETURN_IF_ERROR(CheckCount("cache_salt", prompt.cache_salt().size(), kMaxSaltBytes, "bytes"));
  const int32_t max_top = std::min(kMaxTopLogprobs, model.executor->info().vocab_size);
  RETURN_IF_ERROR(CheckRange("sampling.top_logprobs", sampling.top_logprobs(), 0, max_top));
  RETURN_IF_ERROR(
      CheckRange("sampling.prompt_top_logprobs", sampling.prompt_top_logprobs(), 0, max_top));
  if (sampling.prompt_top_logprobs() > 0 && !sampling.prompt_logprobs()) {
    return Invalid("sampling.prompt_top_logprobs: goes with prompt_logprobs");
  }
  SequenceRequest& sequence = checked.sequence;
  sequence.cache_salt = prompt.cache_salt();
  sequence.logprobs = sampling.logprobs();
  sequence.top_logprobs = sampling.top_logprobs();
  sequence.prompt_logprobs = sampling.prompt_logprobs();
  sequence.prompt_top_logprobs = sampling.prompt_top_logprobs();
  checked.starts_text = !prompt.messages().empty() && !prompt.chat().continue_final_message();
  checked.kept_text = {sampling.keep_special_tokens(), sampling.include_stop()};
  if (prompt.has_truncation()) RETURN_IF_ERROR(CheckTruncation(prompt.truncation()));
  RETURN_IF_ERROR(CheckFilters(sampling));
  RETURN_IF_ERROR(CheckPenalties(sampling));
  ASSIGN_OR_RETURN(checked.stop_strings, StopStrings(sampling, model));
  RETURN_IF_ERROR(CheckContent(prompt, model));
  return checked;
}

// Before an activated LoRA starts, only the base model's tokens can be read.
absl::Status CheckIdsAndActivate(const v1::Prompt& prompt, const AdapterMix& mix,
                                 const ModelInfo& base, SequenceRequest& sequence) {
  const std::span<const int32_t> tokens = sequence.prompt;
  const std::string_view field = ContentField(prompt);
  RETURN_IF_ERROR(CheckTokenIds(field, tokens, VocabSize(mix, base)));
  sequence.adapters_from = ActivationStart(mix, tokens);
  const size_t base_tokens = std::min<size_t>(sequence.adapters_from, tokens.size());
  return CheckTokenIds(field, tokens.first(base_tokens), base.vocab_size);
}

absl::StatusOr<std::string> CheckTokenFields(const v1::Prompt& prompt, const AdapterMix& mix,
                                             const ServedModel& model,
                                             const GenerateOptions& options,
                                             SequenceRequest& sequence) {
  const v1::Sampling& sampling = prompt.sampling();
  const ModelInfo& base = model.executor->info();
  const int32_t vocab_size = VocabSize(mix, base);
  ASSIGN_OR_RETURN(sequence.sampling, SamplingOf(sampling, mix, model));
  ASSIGN_OR_RETURN(sequence.stop_tokens, StopTokens(sampling, vocab_size, mix, model));
  ASSIGN_OR_RETURN(sequence.logit_bias, LogitBias(sampling, vocab_size));
  std::string rendered;
  ASSIGN_OR_RETURN(sequence.prompt, PromptTokens(prompt, mix, model, rendered));
  RETURN_IF_ERROR(TruncateIfAsked(prompt, mix, model, options, sequence.prompt));
  ASSIGN_OR_RETURN(sequence.max_tokens,
                   MaxTokens(prompt, std::ssize(sequence.prompt), mix, model, options));
  RETURN_IF_ERROR(CheckIdsAndActivate(prompt, mix, base, sequence));
  return rendered;
}

absl::StatusOr<std::vector<NamedAdapter>> AdapterOfId(const std::string& id) {
  v1::Prompt prompt;
  prompt.set_adapter_id(id);
  return NamedAdapters(prompt);
}

}  // namespace

std::string PromptField(int index, std::string_view field) {
  return absl::StrCat("prompts[", index, "].", field);
}

std::string_view ContentField(const v1::Prompt& prompt) {
  if (!prompt.messages().empty()) return "messages";
  return HasText(prompt) ? "text" : "token_ids";
}

std::string AdapterField(const v1::GenerateRequest& request, int index) {
  return PromptField(index, request.prompts(index).adapters().empty() ? "adapter_id" : "adapters");
}

absl::Status CheckPromptCount(std::string_view field, size_t count) {
  constexpr size_t kMaxPrompts = 1024;
  if (count == 0) return Invalid(field, ": is empty");
  return CheckCount(field, count, kMaxPrompts, "prompts");
}

absl::StatusOr<CheckedPrompt> CheckPrompt(const v1::GenerateRequest& request, int index,
                                          const ServedModel& model) {
  absl::StatusOr<CheckedPrompt> checked = CheckFields(request.prompts(index), model);
  if (!checked.ok()) return Invalid(PromptField(index, checked.status().message()));
  checked->sequence.index = index;
  return checked;
}

absl::StatusOr<std::string> CheckTokens(const v1::GenerateRequest& request, int index,
                                        const AdapterMix& mix, const ServedModel& model,
                                        const GenerateOptions& options, SequenceRequest& sequence) {
  absl::StatusOr<std::string> rendered =
      CheckTokenFields(request.prompts(index), mix, model, options, sequence);
  if (!rendered.ok()) return Invalid(PromptField(index, rendered.status().message()));
  return rendered;
}

absl::Status CheckTokensToRead(const v1::Prompt& prompt, const AdapterMix& mix,
                               const ServedModel& model, SequenceRequest& sequence) {
  std::string rendered;
  ASSIGN_OR_RETURN(sequence.prompt, PromptTokens(prompt, mix, model, rendered));
  RETURN_IF_ERROR(TruncateIfAsked(prompt, mix, model, {.prompt_only = true}, sequence.prompt));
  if (std::ssize(sequence.prompt) > model.engine.max_context_tokens()) {
    return TooLong(ContentField(prompt), absl::StrCat("it has ", sequence.prompt.size(), " tokens"),
                   model);
  }
  return CheckIdsAndActivate(prompt, mix, model.executor->info(), sequence);
}

absl::StatusOr<std::shared_ptr<const Tokenizer>> TokenizerOf(const AdapterMix& mix,
                                                             const ServedModel& model) {
  std::shared_ptr<const Tokenizer> chosen;
  for (const auto& [version, weight] : mix) {
    std::shared_ptr<const Tokenizer> own = AdapterTexts::Of(*version).tokenizer;
    if (!own || own == chosen) continue;
    if (chosen && own->Describe() != chosen->Describe()) {
      return Invalid("adapters: ", DescribeAdapter(version->id),
                     " has another tokenizer than another adapter of the mix");
    }
    chosen = std::move(own);
  }
  return chosen ? chosen : model.text.tokenizer;
}

absl::StatusOr<std::vector<NamedAdapter>> CheckRequest(const v1::TokenizeRequest& request,
                                                       const ServedModel& model) {
  RETURN_IF_ERROR(CheckHasTokenizer(request.has_prompt() ? "prompt" : "text", model));
  if (!request.has_prompt()) {
    RETURN_IF_ERROR(CheckCount("text", request.text().size(), kMaxTokenizeBytes, "bytes"));
    return AdapterOfId(request.adapter_id());
  }
  if (!request.text().empty() || request.omit_special_tokens() || !request.adapter_id().empty()) {
    return Invalid("prompt: goes in place of text, omit_special_tokens and adapter_id");
  }
  absl::StatusOr<CheckedPrompt> checked = CheckFields(request.prompt(), model);
  if (!checked.ok()) return Invalid("prompt.", checked.status().message());
  return std::move(checked->adapters);
}

absl::StatusOr<std::vector<NamedAdapter>> CheckRequest(const v1::DetokenizeRequest& request,
                                                       const ServedModel& model) {
  RETURN_IF_ERROR(CheckHasTokenizer("token_ids", model));
  RETURN_IF_ERROR(CheckCount("token_ids", request.token_ids_size(), kMaxDetokenizeTokens, "ids"));
  return AdapterOfId(request.adapter_id());
}

absl::StatusOr<std::vector<int32_t>> TokensOfAnyLength(const v1::Prompt& prompt,
                                                       const AdapterMix& mix,
                                                       const ServedModel& model) {
  std::string rendered;
  ASSIGN_OR_RETURN(std::vector<int32_t> tokens,
                   PromptTokens(prompt, mix, model, rendered, /*must_fit=*/false));
  RETURN_IF_ERROR(TruncateIfAsked(prompt, mix, model, {}, tokens));
  RETURN_IF_ERROR(
      CheckTokenIds(ContentField(prompt), tokens, VocabSize(mix, model.executor->info())));
  return tokens;
}

int64_t TokenizingBytes(const v1::Prompt& prompt, const ServedModel& model) {
  int64_t text_bytes = 0;
  if (!prompt.messages().empty()) {
    text_bytes = static_cast<int64_t>(prompt.ByteSizeLong());
  } else if (model.text.tokenizer) {
    text_bytes = std::min<int64_t>(std::ssize(prompt.text()),
                                   MaxTextBytes(prompt, *model.text.tokenizer, model));
  }
  return kTokenizingBytesPerByte * text_bytes;
}

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids,
                           int32_t vocab_size) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] >= 0 && ids[i] < vocab_size) continue;
    return Invalid(field, ": token id ", ids[i], " at position ", i,
                   " is outside the vocabulary of ", vocab_size, " tokens");
  }
  return absl::OkStatus();
}

}  // namespace loraplex
