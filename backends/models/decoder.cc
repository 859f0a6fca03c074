#include "backends/models/decoder.h"

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Decoder> Decoder::Load(Loader& loader, Group& group, const ModelConfig& config,
                                      ExpertPlacement placement) {
  const StreamSpec& stream = config.stream;
  const auto load_norm = [&](const std::string& module) {
    return RmsNorm::Load(loader, module, stream.hidden, stream.norm_epsilon);
  };
  Decoder model;
  model.hidden_ = stream.hidden;
  model.rotary_ = config.rotary;
  ASSIGN_OR_RETURN(model.embedding_,
                   Embedding::Load(loader, group, config.vocabulary, stream.hidden));
  for (const BlockSpec& spec : config.blocks) {
    const std::string layer = absl::StrCat("model.layers.", model.blocks_.size());
    Block& block = model.blocks_.emplace_back();
    ASSIGN_OR_RETURN(block.attention_norm, load_norm(layer + ".input_layernorm"));
    ASSIGN_OR_RETURN(block.attention,
                     Attention::Load(loader, group, layer + ".self_attn", stream, spec.attention));
    ASSIGN_OR_RETURN(block.feed_forward_norm, load_norm(layer + ".post_attention_layernorm"));
    if (const auto* moe = std::get_if<MoeSpec>(&spec.feed_forward)) {
      ASSIGN_OR_RETURN(block.feed_forward,
                       Moe::Load(loader, group, layer + ".mlp", stream, *moe, placement));
    } else {
      ASSIGN_OR_RETURN(block.feed_forward, Mlp::Load(loader, group, layer + ".mlp", stream,
                                                     std::get<MlpSpec>(spec.feed_forward), {}));
    }
  }
  ASSIGN_OR_RETURN(model.final_norm_, load_norm("model.norm"));
  ASSIGN_OR_RETURN(model.head_, Head::Load(loader, model.embedding_, config.vocabulary));
  RETURN_IF_ERROR(loader.checkpoint.CheckAllUsed());
  return model;
}

absl::Status Decoder::Run(const Pass& pass, const StepPlan& plan, const at::Tensor& tokens,
                          std::span<const KvCache> caches, LogitsSink sink) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor angles =
      RotaryAngles(rotary_, plan.positions).to(tokens.device(), at::kFloat, /*non_blocking=*/true);
  const at::Tensor hidden = pass.scratch.Take({tokens.numel(), hidden_});
  RETURN_IF_ERROR(ThroughLastAttention(pass, plan, tokens, angles, caches, hidden));

  if (plan.head_rows.empty()) return absl::OkStatus();
  std::vector<int32_t> wanted;
  wanted.reserve(plan.head_rows.size());
  for (const HeadRow& head_row : plan.head_rows) wanted.push_back(head_row.row);
  const Pass head_pass = pass.Select(wanted);
  const at::Tensor last = hidden.index_select(0, pass.scratch.Upload(wanted));
  RETURN_IF_ERROR(ThroughFinalNorm(head_pass, last));
  return head_.Forward(head_pass, last, sink);
}

absl::Status Decoder::RunAllRows(const Pass& pass, const StepPlan& plan, const at::Tensor& tokens,
                                 const at::Tensor& angles, std::span<const KvCache> caches,
                                 const at::Tensor& logits) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor hidden = pass.scratch.Take({tokens.numel(), hidden_});
  RETURN_IF_ERROR(ThroughLastAttention(pass, plan, tokens, angles, caches, hidden));
  RETURN_IF_ERROR(ThroughFinalNorm(pass, hidden));
  return head_.Logits(pass, hidden, logits);
}

absl::Status Decoder::Block::FeedForward(const Pass& pass, const at::Tensor& normed,
                                         const at::Tensor& hidden, FollowingNorm* norm) const {
  if (const Moe* moe = std::get_if<Moe>(&feed_forward)) return moe->AddTo(pass, normed, hidden);
  return std::get<Mlp>(feed_forward).AddTo(pass, normed, hidden, /*row_scale=*/{}, norm);
}

absl::Status Decoder::ThroughLastAttention(const Pass& pass, const StepPlan& plan,
                                           const at::Tensor& tokens, const at::Tensor& angles,
                                           std::span<const KvCache> caches,
                                           const at::Tensor& hidden) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor normed = pass.scratch.Take(hidden.sizes());
  RETURN_IF_ERROR(embedding_.Forward(pass, tokens, hidden));
  blocks_[0].attention_norm.Forward(pass, hidden, normed);
  for (size_t layer = 0;; ++layer) {
    const Block& block = blocks_[layer];
    const auto attend = [&](FollowingNorm* norm) {
      return block.attention.AddTo(pass, plan, angles, caches[layer], normed, hidden, norm);
    };
    const auto feed_forward = [&](FollowingNorm* norm) {
      return block.FeedForward(pass, normed, hidden, norm);
    };
    if (layer + 1 == blocks_.size()) return attend(nullptr);
    RETURN_IF_ERROR(block.feed_forward_norm.After(pass, attend, hidden, normed));
    RETURN_IF_ERROR(blocks_[layer + 1].attention_norm.After(pass, feed_forward, hidden, normed));
  }
}

absl::Status Decoder::ThroughFinalNorm(const Pass& pass, const at::Tensor& hidden) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor normed = pass.scratch.Take(hidden.sizes());
  blocks_.back().feed_forward_norm.Forward(pass, hidden, normed);
  RETURN_IF_ERROR(blocks_.back().FeedForward(pass, normed, hidden, nullptr));
  final_norm_.Forward(pass, hidden, hidden);
  return absl::OkStatus();
}

}  // namespace loraplex
