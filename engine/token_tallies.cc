#include "engine/token_tallies.h"

#include <algorithm>

namespace loraplex {

void TokenTallies::AddTo(const SequenceRequest& request, std::span<const int32_t> tokens,
                         int32_t prompt_tokens, std::span<const int32_t> drafted, HeadRow& head,
                         StepPlan& plan) {
  if (tallies_.empty()) {
    for (const auto& [token, bias] : request.logit_bias) Of(token).bias = bias;
  }
  const SamplingParams& params = request.sampling;
  const bool prompt_counts = params.repetition_penalty != 1;
  if (prompt_counts || params.presence_penalty != 0 || params.frequency_penalty != 0) {
    for (; counted_ < std::ssize(tokens) && tokens[counted_] >= 0; ++counted_) {
      if (counted_ >= prompt_tokens) {
        ++Of(tokens[counted_]).outputs;
      } else if (prompt_counts) {
        Of(tokens[counted_]).in_prompt = 1;
      }
    }
    head.tally_own_token = counted_ < std::ssize(tokens);
  } else {
    drafted = {};
  }
  head.first_tally = static_cast<int32_t>(plan.tallies.size());
  plan.tallies.insert(plan.tallies.end(), tallies_.begin(), tallies_.end());
  for (const int32_t token : drafted) {
    const auto run = plan.tallies.begin() + head.first_tally;
    const auto place = places_.find(token);
    const auto tally = place != places_.end()
                           ? run + static_cast<ptrdiff_t>(place->second)
                           : std::ranges::find(run + std::ssize(tallies_), plan.tallies.end(),
                                               token, &TokenTally::token);
    if (tally == plan.tallies.end()) {
      plan.tallies.push_back({.token = token, .outputs = 1});
    } else {
      ++tally->outputs;
    }
  }
  head.num_tallies = static_cast<int32_t>(plan.tallies.size()) - head.first_tally;
}

TokenTally& TokenTallies::Of(int32_t token) {
  const auto [place, is_new] = places_.emplace(token, tallies_.size());
  if (is_new) tallies_.push_back({.token = token});
  return tallies_[place->second];
}

}  // namespace loraplex
