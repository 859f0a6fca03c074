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

absl::Status Decoder::Block::FeedForward(const Pass& pass, const at::Tensor& hidden) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor normed = pass.scratch.Take(hidden.sizes());
  feed_forward_norm.Forward(pass, hidden, normed);
  return std::visit([&](const auto& layer) { return layer.AddTo(pass, normed, hidden); },
                    feed_forward);
}

absl::StatusOr<std::vector<HeadResult>> Decoder::Run(const Pass& pass, const StepPlan& plan,
                                                     const at::Tensor& tokens,
                                                     std::span<const KvCache> caches) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor angles = RotaryAngles(rotary_, plan.positions, tokens.device());
  const at::Tensor hidden = pass.scratch.Take({tokens.numel(), hidden_});
  RETURN_IF_ERROR(embedding_.Forward(pass, tokens, hidden));
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    if (layer > 0) RETURN_IF_ERROR(blocks_[layer - 1].FeedForward(pass, hidden));
    const Scratch::Scope layer_scope(pass.scratch);
    const at::Tensor normed = pass.scratch.Take(hidden.sizes());
    blocks_[layer].attention_norm.Forward(pass, hidden, normed);
    RETURN_IF_ERROR(
        blocks_[layer].attention.AddTo(pass, plan, angles, caches[layer], normed, hidden));
  }

  // After the last attention, only the rows that are sampled or scored matter.
  if (plan.head_rows.empty()) return std::vector<HeadResult>();
  std::vector<int32_t> wanted;
  wanted.reserve(plan.head_rows.size());
  for (const HeadRow& head_row : plan.head_rows) wanted.push_back(head_row.row);
  const Pass head_pass = pass.Select(wanted);
  const at::Tensor last = hidden.index_select(0, pass.scratch.Upload(wanted));
  RETURN_IF_ERROR(blocks_.back().FeedForward(head_pass, last));
  final_norm_.Forward(head_pass, last, last);
  return head_.Forward(head_pass, plan, tokens, last);
}

}  // namespace loraplex
