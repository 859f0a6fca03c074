#include "backends/decoder/decoder.h"

#include <numeric>
#include <utility>

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Decoder> Decoder::Load(Loader& loader, Group& group, const ModelDescription& model,
                                      ExpertPlacement placement) {
  Decoder decoder;
  decoder.hidden_ = model.hidden();
  decoder.residual_scale_ = model.residual_scale;
  ASSIGN_OR_RETURN(decoder.embedding_, Embedding::Load(loader, group, model.vocabulary));
  for (const BlockSpec& block : model.blocks) {
    RETURN_IF_ERROR(decoder.AddBranch(loader, block.attention_norms,
                                      Attention::Load(loader, group, block.attention)));
    decoder.branches_.back().rotary_table = decoder.rotary_.Add(block.attention.rotary);
    const BranchNorms& norms = block.feed_forward_norms;
    if (const auto* moe = std::get_if<MoeSpec>(&block.feed_forward)) {
      RETURN_IF_ERROR(decoder.AddBranch(
          loader, norms, Moe::Load(loader, group, *moe, placement, model.residual_scale)));
    } else {
      RETURN_IF_ERROR(decoder.AddBranch(
          loader, norms, Mlp::Load(loader, group, std::get<MlpSpec>(block.feed_forward), {})));
    }
  }
  ASSIGN_OR_RETURN(decoder.final_norm_, RmsNorm::Load(loader, model.final_norm));
  ASSIGN_OR_RETURN(decoder.head_, Head::Load(loader, decoder.embedding_, model.vocabulary));
  RETURN_IF_ERROR(loader.checkpoint.CheckAllUsed());
  return decoder;
}

template <typename Layer>
absl::Status Decoder::AddBranch(Loader& loader, const BranchNorms& norms,
                                absl::StatusOr<Layer> layer) {
  Branch& branch = branches_.emplace_back();
  ASSIGN_OR_RETURN(branch.layer, std::move(layer));
  if (norms.before) {
    ASSIGN_OR_RETURN(branch.before, RmsNorm::Load(loader, *norms.before));
  }
  if (norms.after) {
    ASSIGN_OR_RETURN(branch.after, RmsNorm::Load(loader, *norms.after));
  }
  return absl::OkStatus();
}

std::vector<KvCache> Decoder::NewCaches(const Kernels& kernels, const CacheLayout& layout,
                                        int64_t blocks) const {
  std::vector<KvCache> stores(layout.stores);
  std::vector<KvCache> caches;
  for (int64_t layer = 0; layer < layers(); ++layer) {
    const CacheLayout::Place place = layout.places[layer];
    KvCache& store = stores[place.store];
    if (!store.blocks.defined()) {
      const auto& attention = std::get<Attention>(branches_[kBranchesInLayer * layer].layer);
      store = kernels.NewKvCache(attention.shape(), blocks);
    }
    caches.emplace_back(store).group = place.group;
  }
  return caches;
}

int64_t Decoder::BlockBytes(const Kernels& kernels, const CacheLayout& layout) const {
  const std::vector<KvCache> caches = NewCaches(kernels, layout, 1);
  std::vector<int64_t> bytes(layout.stores);
  for (int64_t layer = 0; layer < layers(); ++layer) {
    bytes[layout.places[layer].store] = static_cast<int64_t>(caches[layer].blocks.nbytes());
  }
  return std::reduce(bytes.begin(), bytes.end());
}

absl::Status Decoder::Run(const Pass& pass, const Step& step, LogitsSink sink) const {
  const Scratch::Scope scope(pass.scratch);
  const int64_t last = std::ssize(branches_) - 1;
  const at::Tensor hidden = pass.scratch.Take({step.tokens.numel(), hidden_});
  const std::vector<Rotation> rotations = Rotations(step);
  RETURN_IF_ERROR(Embed(pass, step, hidden));
  RETURN_IF_ERROR(RunBranches(pass, step, rotations, {0, last}, hidden));

  // After the last attention, only the rows that are sampled or scored matter.
  if (step.plan.head_rows.empty()) return absl::OkStatus();
  std::vector<int32_t> wanted;
  wanted.reserve(step.plan.head_rows.size());
  for (const HeadRow& head_row : step.plan.head_rows) wanted.push_back(head_row.row);
  const Pass head_pass = pass.Select(wanted);
  const at::Tensor kept = hidden.index_select(0, pass.scratch.Upload(wanted));
  RETURN_IF_ERROR(RunBranches(head_pass, step, {}, {last, last + 1}, kept));
  final_norm_.Forward(head_pass, kept, kept);
  return head_.Forward(head_pass, kept, sink);
}

absl::Status Decoder::RunAllRows(const Pass& pass, const Step& step,
                                 const at::Tensor& logits) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor hidden = pass.scratch.Take({step.tokens.numel(), hidden_});
  RETURN_IF_ERROR(Embed(pass, step, hidden));
  RETURN_IF_ERROR(RunLayers(pass, step, {0, layers()}, hidden));
  return Logits(pass, hidden, logits);
}

absl::Status Decoder::Embed(const Pass& pass, const Step& step, const at::Tensor& hidden) const {
  return embedding_.Forward(pass, step.tokens, hidden);
}

absl::Status Decoder::RunLayers(const Pass& pass, const Step& step, Range layers,
                                const at::Tensor& hidden) const {
  return RunBranches(pass, step, Rotations(step),
                     {kBranchesInLayer * layers.begin, kBranchesInLayer * layers.end}, hidden);
}

absl::Status Decoder::Logits(const Pass& pass, const at::Tensor& hidden,
                             const at::Tensor& logits) const {
  final_norm_.Forward(pass, hidden, hidden);
  return head_.Logits(pass, hidden, logits);
}

std::vector<Rotation> Decoder::Rotations(const Step& step) const {
  if (step.angles.defined()) return rotary_.Views(step.angles);
  return rotary_.Views(
      rotary_.Angles(step.plan).to(step.tokens.device(), at::kFloat, /*non_blocking=*/true));
}

// Each norm is offered to the operation before it, so a branch's `before` runs with its
// predecessor.
absl::Status Decoder::RunBranches(const Pass& pass, const Step& step,
                                  std::span<const Rotation> rotations, Range branches,
                                  const at::Tensor& hidden) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor normed = pass.scratch.Take(hidden.sizes());
  const auto norm_before = [&](int64_t index) -> const RmsNorm* {
    if (index >= branches.end) return nullptr;
    const std::optional<RmsNorm>& norm = branches_[index].before;
    return norm ? &*norm : nullptr;
  };
  if (const RmsNorm* first = norm_before(branches.begin)) first->Forward(pass, hidden, normed);
  for (int64_t index = branches.begin; index < branches.end; ++index) {
    const Branch& branch = branches_[index];
    const at::Tensor& x = branch.before ? normed : hidden;
    const auto add_branch = [&](FollowingNorm* offer) -> absl::Status {
      if (!branch.after) return RunLayerOf(index, pass, step, rotations, x, hidden, offer, hidden);
      const Scratch::Scope inner(pass.scratch);
      const at::Tensor raw = pass.scratch.Take(hidden.sizes());
      const auto run_layer = [&](FollowingNorm* own_offer) {
        return RunLayerOf(index, pass, step, rotations, x, /*residual=*/{}, own_offer, raw);
      };
      RETURN_IF_ERROR(branch.after->After(pass, run_layer, raw, normed));
      pass.kernels.SumPairs(normed, /*accumulate=*/true, hidden);
      return absl::OkStatus();
    };
    const RmsNorm* const next = norm_before(index + 1);
    RETURN_IF_ERROR(next ? next->After(pass, add_branch, hidden, normed) : add_branch(nullptr));
  }
  return absl::OkStatus();
}

absl::Status Decoder::RunLayerOf(int64_t branch, const Pass& pass, const Step& step,
                                 std::span<const Rotation> rotations, const at::Tensor& x,
                                 const at::Tensor& residual, FollowingNorm* offer,
                                 const at::Tensor& out) const {
  const auto& layer = branches_[branch].layer;
  if (const Moe* moe = std::get_if<Moe>(&layer)) {
    return moe->AddTo(pass, x, residual.defined() ? out : out.zero_(), step.expert_use);
  }
  const Epilogue epilogue{.scale = residual_scale_, .residual = residual, .norm = offer};
  if (const Mlp* mlp = std::get_if<Mlp>(&layer)) return mlp->Forward(pass, x, epilogue, out);
  const Attention::Context context{step.plan, rotations[branches_[branch].rotary_table],
                                   step.caches[branch / kBranchesInLayer]};
  return std::get<Attention>(layer).Forward(pass, context, x, epilogue, out);
}

}  // namespace loraplex
