#include "server/requests/prompt_constraint.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "common/status_macros.h"
#include "server/requests/prompt_checks.h"
#include "server/requests/support/answer_plan.h"
#include "server/text/grammar/structural_tag.h"

namespace loraplex {
namespace {

// Allows every token but the stop tokens.
class NoStopping final : public TokenConstraint {
 public:
  NoStopping(std::vector<int32_t> stop_tokens, int32_t vocab_size)
      : stop_tokens_(std::move(stop_tokens)), vocab_size_(vocab_size) {}

  absl::StatusOr<TokenMask> NextMask(std::optional<int32_t>) override {
    if (mask_) return mask_;
    auto mask = std::make_shared<TokenBits>(vocab_size_);
    std::ranges::fill(mask->words, ~0U);
    for (const int32_t token : stop_tokens_) mask->Set(token, false);
    return mask_ = std::move(mask);
  }

  void Rewind(int32_t) override {}

 private:
  const std::vector<int32_t> stop_tokens_;
  const int32_t vocab_size_;
  TokenMask mask_;
};

// A config may name end tokens that the model does not have.
std::vector<int32_t> Within(int32_t vocab_size, std::vector<int32_t> tokens) {
  std::erase_if(tokens, [&](int32_t token) { return token < 0 || token >= vocab_size; });
  return tokens;
}

absl::Status CheckMinTokens(int32_t min_tokens, const SequenceRequest& sequence,
                            int32_t vocab_size) {
  if (min_tokens < 0 || min_tokens > sequence.max_tokens) {
    return Invalid("must be from 0 to the ", sequence.max_tokens, " of max_tokens, not ",
                   min_tokens);
  }
  if (min_tokens == 0) return absl::OkStatus();
  const std::vector<int32_t> stops = Within(vocab_size, sequence.stop_tokens);
  if (std::ssize(absl::flat_hash_set<int32_t>(stops.begin(), stops.end())) < vocab_size) {
    return absl::OkStatus();
  }
  return Invalid("cannot be reached, because every token is a stop token");
}

absl::StatusOr<v1::Constraint> DefaultConstraint(const AdapterMix& mix, const ServedModel& model) {
  v1::Constraint constraint;
  for (const auto& [version, weight] : mix) {
    std::optional<std::string> schema = model.default_schemas.Find(version->id);
    if (!schema) continue;
    if (constraint.has_json_schema() && constraint.json_schema() != *schema) {
      return Invalid("is needed, since the mix's adapters differ in their default schemas");
    }
    constraint.set_json_schema(*std::move(schema));
  }
  return constraint;
}

}  // namespace

absl::StatusOr<std::optional<PromptConstraint>> FindConstraint(
    const v1::GenerateRequest& request, int index, const AdapterMix& mix, const ServedModel& model,
    const GenerateOptions& options, const SequenceRequest& sequence, std::string_view chat_text,
    AnswerReading& reading) {
  const v1::Prompt& prompt = request.prompts(index);
  const auto field = [&](std::string_view name) {
    return absl::StrCat("prompts[", index, "].", name);
  };
  const int32_t vocab_size = VocabSize(mix, model.executor->info());
  RETURN_IF_ERROR(WithContext(CheckMinTokens(prompt.sampling().min_tokens(), sequence, vocab_size),
                              field("sampling.min_tokens")));

  PromptConstraint found{.request = {.constraint = prompt.constraint(),
                                     .vocab_size = vocab_size,
                                     .scope = options.cache_scope,
                                     .tenant = options.tenant->name,
                                     .weight = options.tenant->weight,
                                     .lane = options.lane},
                         .field_prefix = field("constraint.")};
  v1::Constraint& constraint = found.request.constraint;
  if (!prompt.has_constraint() && !options.prompt_only) {
    absl::StatusOr<v1::Constraint> fallback = DefaultConstraint(mix, model);
    RETURN_IF_ERROR(WithContext(fallback.status(), field("constraint")));
    constraint = *std::move(fallback);
    found.field_prefix = absl::StrCat(AdapterField(request, index), ": its default ");
  }
  absl::StatusOr<AnswerPlan> plan = PlanAnswer(prompt, chat_text, constraint, mix, model.text);
  if (!plan.ok()) return Invalid(field(plan.status().message()));
  reading = std::move(plan->reading);
  if (std::optional<v1::Constraint>& joined = plan->constraint) {
    found.field_prefix = plan->constrains_calls
                             ? field("chat.tools: as a ")
                             : absl::StrCat(found.field_prefix, KindName(constraint), ": as a ");
    constraint = *std::move(joined);
  }
  if (constraint.kind_case() == v1::Constraint::KIND_NOT_SET) return std::nullopt;

  const std::string kind = absl::StrCat(found.field_prefix, KindName(constraint));
  ASSIGN_OR_RETURN(found.request.tokenizer, TokenizerOf(mix, model));
  if (!found.request.tokenizer) {
    return Invalid(kind, ": the model has no tokenizer, and serves only token ids");
  }
  if (Within(vocab_size, model.EndTokens(mix)).empty() &&
      prompt.sampling().stop_token_ids().empty()) {
    return Invalid(kind, ": the model has no end token to end the answer; give stop_token_ids");
  }
  return found;
}

void Constrain(const v1::Sampling& sampling, const std::optional<PromptConstraint>& constraint,
               const ServedModel& model, const std::shared_ptr<MemoryCharge>& memory,
               SequenceRequest& sequence) {
  const int32_t vocab_size = VocabSize(sequence.adapters, model.executor->info());
  if (!constraint) {
    if (sampling.min_tokens() == 0 || sequence.stop_tokens.empty()) return;
    sequence.constraint =
        std::make_shared<NoStopping>(Within(vocab_size, sequence.stop_tokens), vocab_size);
    sequence.constrained_tokens = sampling.min_tokens();
    return;
  }

  AnswerRules rules{
      .min_tokens = sampling.min_tokens(),
      .field = absl::StrCat(constraint->field_prefix, KindName(constraint->request.constraint)),
      // The engine may keep the answer for a step after the call has ended.
      .charge = [call = std::weak_ptr(memory)](int64_t bytes) {
        const std::shared_ptr<MemoryCharge> charge = call.lock();
        return charge ? charge->Add(bytes, MemoryCharge::Kind::kGrowth) : absl::OkStatus();
      }};
  // Even with ignore_eos, an answer must end where its grammar does.
  for (const int32_t token : model.EndTokens(sequence.adapters)) {
    if (absl::c_linear_search(sequence.stop_tokens, token)) continue;
    sequence.stop_tokens.push_back(token);
    rules.last_resort_tokens.push_back(token);
  }
  rules.stop_tokens = Within(vocab_size, sequence.stop_tokens);
  sequence.constraint = constraint->grammar->NewAnswer(std::move(rules));
  sequence.speculate &= constraint->grammar->can_rewind();
}

int64_t MaskBytes(const v1::Sampling& sampling, const std::optional<PromptConstraint>& constraint,
                  int32_t vocab_size, int32_t speculative_tokens) {
  const int64_t mask = vocab_size / 8;
  if (!constraint) return sampling.min_tokens() > 0 ? mask : 0;
  // Three masks can be alive at once, and one for each drafted token. The first state of a grammar
  // goes uncharged.
  return (3 + speculative_tokens) * mask + Grammar::kUnchargedBytes +
         static_cast<int64_t>(constraint->request.constraint.ByteSizeLong());
}

}  // namespace loraplex
