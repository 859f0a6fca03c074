#include "server/requests/support/call_meter.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace loraplex {

void Period::Cover(const Period& other) {
  begin = std::min(begin, other.begin);
  end = std::max(end, other.end);
}

void CallMeter::OnSubmit(int32_t index, std::span<const std::string_view> ids, const Period& load) {
  const auto [found, is_new] = work_of_adapter_.try_emplace(
      ids.empty() ? std::string(kBaseModel) : absl::StrJoin(ids, "//"), work_.size());
  if (is_new) {
    work_.push_back({.adapter = found->first});
    accounts_.emplace_back();
  }
  if (index >= std::ssize(prompts_)) prompts_.resize(index + 1);
  prompts_[index].work = found->second;
  work_[found->second].load.Cover(load);
}

void CallMeter::OnPrefill(int32_t index, int32_t begin, int32_t end, absl::Time now) {
  Prompt& prompt = prompts_[index];
  if (end <= prompt.counted_tokens) return;
  Usage usage{.prompt_tokens = end - prompt.counted_tokens};
  if (prompt.counted_tokens == 0) {
    usage.prompts = 1;
    usage.cached_tokens = begin;
    work_[prompt.work].prefill.Cover({now, now});
    ++work_[prompt.work].prefilling;
  }
  prompt.counted_tokens = end;
  Count(prompt.work, usage, now);
}

void CallMeter::OnToken(int32_t index, bool for_client, absl::Time now) {
  Prompt& prompt = prompts_[index];
  AdapterWork& work = work_[prompt.work];
  if (!std::exchange(prompt.has_token, true)) {
    work.prefill.Cover({now, now});
    --work.prefilling;
  }
  if (!for_client) return;
  work.decode.Cover({now, now});
  Count(prompt.work, {.output_tokens = 1}, now);
}

void CallMeter::OnDrafts(int32_t index, int32_t drafted, int32_t accepted, absl::Time now) {
  Prompt& prompt = prompts_[index];
  const Usage more{.drafted_tokens = drafted - std::exchange(prompt.drafted_tokens, drafted),
                   .accepted_tokens = accepted - std::exchange(prompt.accepted_tokens, accepted)};
  if (more.drafted_tokens > 0 || more.accepted_tokens > 0) Count(prompt.work, more, now);
}

void CallMeter::Count(size_t work, const Usage& usage, absl::Time now) {
  std::optional<TenantMetrics::Account>& account = accounts_[work];
  if (!account) account = metrics_.Open(tenant_, work_[work].adapter, now);
  account->Add(usage, now);
  work_[work].usage += usage;
  total_ += usage;
}

}  // namespace loraplex
