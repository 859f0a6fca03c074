#include "backends/models/rank_limits.h"

#include <string_view>
#include <utility>

#include "common/status_macros.h"

namespace loraplex {

absl::Status CheckRankLimits(const ModelDescription& model, int ranks, ExpertPlacement placement) {
  // Each rank needs at least one of everything that is split.
  std::pair<int64_t, std::string_view> scarcest{model.vocabulary.tokens(), "tokens"};
  const auto split = [&](int64_t count, std::string_view what) {
    if (count < scarcest.first) scarcest = {count, what};
  };
  bool has_experts = false;
  for (const BlockSpec& block : model.blocks) {
    split(block.attention.heads, "attention heads");
    const auto* moe = std::get_if<MoeSpec>(&block.feed_forward);
    if (moe == nullptr) {
      split(std::get<MlpSpec>(block.feed_forward).width(), "columns in an MLP");
      continue;
    }
    has_experts = true;
    if (placement == ExpertPlacement::kSliced) {
      split(moe->expert.width(), "columns in an expert");
    } else {
      split(moe->experts(), "experts");
    }
    if (moe->shared) split(moe->shared->width(), "columns in its shared expert");
  }
  if (placement != ExpertPlacement::kSliced && !has_experts) {
    return Invalid("--expert_parallel needs a mixture of experts, and this model has none");
  }
  if (ranks <= scarcest.first) return absl::OkStatus();
  return Invalid("--tensor_parallel=", ranks, " cannot work: the model has ", scarcest.first, " ",
                 scarcest.second, ", so the sizes that can are 1 to ", scarcest.first);
}

}  // namespace loraplex
