#include "server/requests/prompt_preparer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/status_macros.h"
#include "server/ops/token_bucket.h"
#include "server/requests/prompt_readout.h"
#include "server/requests/support/memory_costs.h"
#include "server/requests/support/tenant_adapters.h"

namespace loraplex {

PromptPreparer::PromptPreparer(ServedModel& model, const v1::GenerateRequest& request,
                               GenerateOptions options, std::shared_ptr<MemoryCharge> memory,
                               Receiver receiver)
    : model_(model),
      request_(request),
      options_(std::move(options)),
      memory_(std::move(memory)),
      receiver_(std::move(receiver)),
      strand_(model.InputWorkers(request.ByteSizeLong()), *options_.tenant, options_.lane) {}

void PromptPreparer::Start() {
  Post([this] { return CheckPrompts(); });
}

void PromptPreparer::Retry(std::vector<int32_t> indices) {
  Post([this, indices = std::move(indices)] {
    for (const int32_t index : indices) groups_[prompts_[index].group].prompts.push_back(index);
    for (const int32_t index : indices) {
      const size_t group = prompts_[index].group;
      if (!groups_[group].ticket && !groups_[group].paused_under) {
        Lease(group, &PromptPreparer::HandOver);
      }
    }
    return absl::OkStatus();
  });
}

void PromptPreparer::Stop() {
  ended_ = true;
  strand_.Post(shared_from_this(), [this] {
    strand_.Close();
    for (const Group& group : groups_) {
      if (group.ticket) model_.adapters.Cancel(*group.ticket);
    }
    groups_.clear();
    ready_.clear();
  });
}

void PromptPreparer::Post(absl::AnyInvocable<absl::Status()> task) {
  strand_.Post(shared_from_this(), [this, task = std::move(task)]() mutable {
    if (ended_) return;
    if (const absl::Status status = task(); !status.ok()) {
      ended_ = true;
      receiver_(status);
    }
  });
}

absl::Status PromptPreparer::CheckPrompts() {
  const Strand::Turn turn;
  do {
    const auto index = static_cast<int32_t>(prompts_.size());
    if (index == request_.prompts_size()) return GroupAndClaim();
    Prompt& prompt = prompts_.emplace_back();
    RETURN_IF_ERROR(CheckFieldsOfTask(request_, index, options_.task, model_));
    ASSIGN_OR_RETURN(prompt.checked, CheckPrompt(request_, index, model_));
    if (prompt.checked.adapters.empty()) RETURN_IF_ERROR(Bind(index, nullptr).status());
  } while (!ended_ && !turn.IsOver());
  Post([this] { return CheckPrompts(); });
  return absl::OkStatus();
}

absl::Status PromptPreparer::GroupAndClaim() {
  std::map<std::string, AdapterRegistry::Claim> claims;
  std::map<std::vector<std::string>, size_t> group_of_ids;
  for (int32_t index = 0; index < request_.prompts_size() && !ended_; ++index) {
    Prompt& prompt = prompts_[index];
    std::vector<std::string> ids;
    ids.reserve(prompt.checked.adapters.size());
    for (const auto& [id, weight] : prompt.checked.adapters) ids.push_back(id);

    const auto [group, is_new] = group_of_ids.try_emplace(ids, groups_.size());
    if (is_new) groups_.emplace_back();
    prompt.group = group->second;
    groups_[prompt.group].prompts.push_back(index);
    if (!is_new) continue;
    for (const std::string& id : ids) {
      if (!claims.contains(id)) {
        absl::StatusOr<AdapterRegistry::Claim> claim =
            ClaimFor(*options_.tenant, model_.adapters, id);
        RETURN_IF_ERROR(WithContext(claim.status(), AdapterField(request_, index)));
        claims[id] = *std::move(claim);
      }
      groups_[prompt.group].claims.push_back(claims[id]);
    }
  }
  if (!ended_) Lease(0, &PromptPreparer::Check);
  return absl::OkStatus();
}

void PromptPreparer::Lease(size_t group, Step next) {
  auto then = [this, self = shared_from_this(), group, next,
               asked = absl::Now()](absl::StatusOr<AdapterLease> lease) {
    const Period wait{asked, absl::Now()};
    Post([this, group, next, wait, lease = std::move(lease)]() mutable {
      groups_[group].ticket.reset();
      Period& longest = groups_[group].longest_wait;
      if (wait.end - wait.begin > longest.end - longest.begin) longest = wait;
      if (lease.ok()) return (this->*next)(group, *std::move(lease));
      return WithContext(lease.status(), AdapterField(request_, groups_[group].prompts.front()));
    });
  };
  if (groups_[group].claims.empty()) return then(AdapterLease());
  groups_[group].ticket = AcquireFor(*options_.tenant, model_.adapters, groups_[group].claims,
                                     std::move(then), options_.lane);
}

// A call compiles one grammar at a time, so that one with many holds up no other call for long.
absl::StatusOr<bool> PromptPreparer::BindGroup(size_t group, const AdapterLease& lease,
                                               Step again) {
  const Strand::Turn turn;
  for (const int32_t index : groups_[group].prompts) {
    if (ended_) return false;
    const bool is_first_time = !prompts_[index].digest;
    RETURN_IF_ERROR(Bind(index, lease).status());
    if (is_first_time && turn.IsOver()) {
      groups_[group].paused_under = lease;
      Post([this, group, again] { return Resume(group, again); });
      return false;
    }
    const std::optional<PromptConstraint>& constraint = prompts_[index].constraint;
    if (!constraint || constraint->grammar) continue;
    // The cache must keep nothing of a call that has ended.
    const std::weak_ptr<PromptPreparer> weak = weak_from_this();
    const auto receive = [this, weak, group, again, index](const GrammarCache::Result& result) {
      const std::shared_ptr<PromptPreparer> self = weak.lock();
      if (!self) return;
      Post([this, group, again, index, result] {
        RETURN_IF_ERROR(TakeGrammar(index, result));
        return Resume(group, again);
      });
    };
    const std::optional<GrammarCache::Result> cached =
        model_.grammars.Get(constraint->request, {[weak] { return !weak.expired(); }, receive});
    if (!cached) {
      groups_[group].paused_under = lease;
      return false;
    }
    RETURN_IF_ERROR(TakeGrammar(index, *cached));
  }
  return true;
}

absl::Status PromptPreparer::Resume(size_t group, Step again) {
  return (this->*again)(group, *std::exchange(groups_[group].paused_under, std::nullopt));
}

absl::Status PromptPreparer::AdmitTokens() const {
  if (!options_.tenant->tokens) return absl::OkStatus();
  int64_t tokens = 0;
  for (const Prompt& prompt : prompts_) tokens += std::ssize(prompt.checked.sequence.prompt);
  return options_.tenant->tokens->Admit(tokens);
}

absl::Status PromptPreparer::TakeGrammar(int32_t index, const GrammarCache::Result& result) {
  PromptConstraint& constraint = *prompts_[index].constraint;
  if (const absl::Status& error = result.status(); !error.ok()) {
    return {error.code(), absl::StrCat(constraint.field_prefix, error.message())};
  }
  constraint.grammar = *result;
  return absl::OkStatus();
}

absl::Status PromptPreparer::Check(size_t group, AdapterLease lease) {
  ASSIGN_OR_RETURN(const bool is_bound, BindGroup(group, lease, &PromptPreparer::Check));
  if (!is_bound) return absl::OkStatus();
  if (group + 1 < groups_.size()) {
    lease = nullptr;
    Lease(group + 1, &PromptPreparer::Check);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(AdmitTokens());
  // Latest first, since those are the ones still in memory.
  for (size_t other = group; other-- > 0;) Lease(other, &PromptPreparer::HandOver);
  return HandOver(group, std::move(lease));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is a Step.
absl::Status PromptPreparer::HandOver(size_t group, AdapterLease lease) {
  ASSIGN_OR_RETURN(const bool is_bound, BindGroup(group, lease, &PromptPreparer::HandOver));
  if (!is_bound) return absl::OkStatus();
  for (const int32_t index : std::exchange(groups_[group].prompts, {})) {
    if (ended_) break;
    ASSIGN_OR_RETURN(AdapterMix mix, Bind(index, lease));
    const Prompt& prompt = prompts_[index];
    ReadyPrompt ready{prompt.checked.sequence, prompt.checked.stop_strings, lease};
    ASSIGN_OR_RETURN(ready.tokenizer, TokenizerOf(mix, model_));
    ready.digest = *prompt.digest;
    ready.starts_text = prompt.checked.starts_text;
    if (lease) ready.lease_wait = groups_[group].longest_wait;
    ready.kept_text = prompt.checked.kept_text;
    ready.reserved_bytes = prompt.reserved_bytes;
    ready.sequence.priority = request_.priority();
    ready.sequence.speculate = options_.speculate;
    // No scope holds a colon, so no salt leads into another scope.
    ready.sequence.cache_salt = absl::StrCat(options_.cache_scope, ":", ready.sequence.cache_salt);
    for (const WeightedAdapter& part : mix) {
      absl::StrAppend(&ready.description,
                      ready.description.empty() ? AdapterField(request_, index) + ": " : " with ",
                      DescribeAdapter(part.version->id));
    }
    ready.sequence.adapters = std::move(mix);
    const v1::Sampling& sampling = request_.prompts(index).sampling();
    Constrain(sampling, prompt.constraint, model_, memory_, ready.sequence);
    ready.min_tokens = sampling.min_tokens();
    ready.reading = prompt.reading;
    ready.reading_plan = prompt.reading_plan;
    ready.has_grammar = prompt.constraint.has_value();
    // The grammar has matched the first token with its leading space, so the text must keep that.
    if (ready.has_grammar && !prompt.constraint->request.constraint.has_structural_tag()) {
      ready.starts_text = false;
    }
    ready_.push_back(std::move(ready));
  }
  // Behind the leases that are granted already, so that their prompts share the first step.
  Post([this] {
    std::ranges::sort(ready_, {}, [](const ReadyPrompt& ready) { return ready.sequence.index; });
    if (!ready_.empty()) receiver_(std::exchange(ready_, {}));
    return absl::OkStatus();
  });
  return absl::OkStatus();
}

absl::StatusOr<AdapterMix> PromptPreparer::Bind(int32_t index, const AdapterLease& lease) {
  Prompt& prompt = prompts_[index];
  AdapterMix parts;
  for (const auto& [id, weight] : prompt.checked.adapters) {
    parts.push_back({(*lease)[parts.size()], weight});
  }
  absl::StatusOr<AdapterMix> mix = MakeMix(std::move(parts), model_.executor->info());
  if (!mix.ok()) return WithContext(mix.status(), AdapterField(request_, index));
  if (std::string digest = MixDigest(*mix); digest != prompt.digest) {
    RETURN_IF_ERROR(CheckAdaptersOfTask(request_, index, *mix, options_.task));
    RETURN_IF_ERROR(options_.task == CallTask::kGenerate ? Tokenize(index, *mix)
                                                         : TokenizeToRead(index, *mix));
    prompt.digest = std::move(digest);
  }
  return mix;
}

absl::Status PromptPreparer::Tokenize(int32_t index, const AdapterMix& mix) {
  Prompt& prompt = prompts_[index];
  SequenceRequest& sequence = prompt.checked.sequence;
  const v1::Prompt& asked = request_.prompts(index);
  RETURN_IF_ERROR(memory_->While(TokenizingBytes(asked, model_), [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::string chat_text,
                     CheckTokens(request_, index, mix, model_, options_, sequence));
    ASSIGN_OR_RETURN(prompt.constraint, FindConstraint(request_, index, mix, model_, options_,
                                                       sequence, chat_text, prompt.reading));
    return absl::OkStatus();
  }));
  // It was charged for an earlier version of its adapter.
  if (prompt.digest) return absl::OkStatus();
  prompt.reserved_bytes = FirstOutputsBytes(sequence, options_);
  const int64_t mask_bytes =
      MaskBytes(asked.sampling(), prompt.constraint, VocabSize(mix, model_.executor->info()),
                options_.speculate ? model_.speculative_tokens : 0);
  // A parser knows the types of the tools' parameters.
  const auto parser_bytes =
      static_cast<int64_t>(prompt.reading.parser ? 4 * asked.chat().ByteSizeLong() : 0);
  return memory_->Add(PromptBytes(sequence) + mask_bytes + parser_bytes + prompt.reserved_bytes);
}

// The answer's size is known now, so all of it is charged. A later version may have a larger head.
absl::Status PromptPreparer::TokenizeToRead(int32_t index, const AdapterMix& mix) {
  Prompt& prompt = prompts_[index];
  SequenceRequest& sequence = prompt.checked.sequence;
  ASSIGN_OR_RETURN(prompt.reading_plan,
                   PlanReadout(request_, index, mix, options_.task, model_, *memory_, sequence));
  const int64_t bytes =
      PromptBytes(sequence) + ReadingBytes(prompt.reading_plan, model_.executor->info().hidden_size,
                                           options_.logprob_bytes);
  if (bytes <= prompt.reserved_bytes) return absl::OkStatus();
  return memory_->Add(bytes - std::exchange(prompt.reserved_bytes, bytes));
}

}  // namespace loraplex
