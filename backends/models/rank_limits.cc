#include "backends/models/rank_limits.h"

#include <string_view>
#include <variant>

#include "common/status_macros.h"

namespace loraplex {
namespace {

// A Scarcest finds what a model has fewest of, among all that is split over ranks.
struct Scarcest {
  void Note(int64_t other_count, std::string_view other) {
    if (other_count >= count) return;
    count = other_count;
    what = other;
  }

  void operator()(const AttentionSpec& attention) { Note(attention.heads, "attention heads"); }
  void operator()(const LatentAttentionSpec& attention) {
    Note(attention.heads, "attention heads");
  }
  void operator()(const DeltaRuleSpec& rule) {
    Note(rule.shape.key_heads, "key heads in a recurrent layer");
  }
  void operator()(const MlpSpec& mlp) { Note(mlp.width(), "columns in an MLP"); }
  void operator()(const MoeSpec& moe) {
    has_experts = true;
    if (placement == ExpertPlacement::kSliced) {
      Note(moe.expert.width(), "columns in an expert");
    } else {
      Note(moe.experts(), "experts");
    }
    if (moe.shared) Note(moe.shared->width(), "columns in its shared expert");
  }
  void operator()(const MlpBesideMoeSpec& both) {
    (*this)(both.mlp);
    (*this)(both.moe);
  }

  ExpertPlacement placement;
  int64_t count = 0;
  std::string_view what;
  bool has_experts = false;
};

}  // namespace

absl::Status CheckRankLimits(const ModelDescription& model, int ranks, ExpertPlacement placement) {
  // Each rank needs at least one of everything that is split.
  Scarcest scarcest{placement, model.vocabulary.tokens(), "tokens"};
  for (const BlockSpec& block : model.blocks) {
    std::visit(scarcest, block.mixer);
    std::visit(scarcest, block.feed_forward);
  }
  if (placement != ExpertPlacement::kSliced && !scarcest.has_experts) {
    return Invalid("--expert_parallel needs a mixture of experts, and this model has none");
  }
  if (ranks <= scarcest.count) return absl::OkStatus();
  return Invalid("--tensor_parallel=", ranks, " cannot work: the model has ", scarcest.count, " ",
                 scarcest.what, ", so the sizes that can are 1 to ", scarcest.count);
}

}  // namespace loraplex
