#include "backends/layers/moe.h"

#include "ATen/ops/arange.h"
#include "backends/layers/expert_dispatch.h"
#include "backends/layers/row_patch.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// With fewer tokens a rank than this, reading the shared expert's weights takes longer than using
// them, and it pays to read only a shard and reduce.
constexpr int64_t kMinTokensForFullWeights = 8;

void CountExperts(const Pass& pass, const at::Tensor& picks, int64_t experts) {
  if (pass.expert_use != nullptr) pass.expert_use->Add(picks, experts);
}

}  // namespace

absl::StatusOr<Moe::Router> Moe::Router::Load(Loader& loader, const std::string& module,
                                              int64_t outputs, int64_t inputs) {
  Router router{.module = module};
  ASSIGN_OR_RETURN(
      router.projection,
      Projection::Load(loader, {{module, outputs, inputs, {0, outputs}, {0, inputs}}}));
  loader.sites.AllowPatches(module);
  return router;
}

void Moe::Router::Score(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
                        const at::Tensor& out) const {
  projection.Apply(pass, {.x = x}, epilogue, out);
  PatchOutputs(pass, module, x, epilogue, out);
}

absl::StatusOr<Moe> Moe::Load(Loader& loader, Group& group, const std::string& module,
                              const StreamSpec& stream, const MoeSpec& spec,
                              ExpertPlacement placement) {
  Moe moe;
  moe.group_ = &group;
  moe.spec_ = spec;
  moe.placement_ = placement;
  const auto alike = [&](const char* projection) {
    return loader.checkpoint.StoredAlike(absl::StrCat(module, ".shared_expert.", projection),
                                         absl::StrCat(module, ".experts.0.", projection));
  };
  if (placement == ExpertPlacement::kSliced && spec.shared_width % spec.width == 0 &&
      alike("gate_proj") && alike("up_proj") && alike("down_proj")) {
    moe.riders_ = spec.shared_width / spec.width;
    moe.rider_ids_ = at::arange(spec.experts, spec.experts + moe.riders_,
                                loader.kernels.activations().dtype(at::kInt));
  }
  ASSIGN_OR_RETURN(moe.router_,
                   Router::Load(loader, module + ".gate", spec.experts, stream.hidden));
  if (spec.shared_width > 0) {
    ASSIGN_OR_RETURN(moe.shared_gate_,
                     Router::Load(loader, module + ".shared_expert_gate", 1, stream.hidden));
  }
  if (spec.shared_width > 0 && moe.riders_ == 0) {
    const bool on_shares = placement == ExpertPlacement::kAllToAll;
    ASSIGN_OR_RETURN(
        moe.shared_,
        Mlp::Load(loader, group, module + ".shared_expert", stream, {.width = spec.shared_width},
                  {.skip_reduce = !on_shares, .full_weights = on_shares}));
  }
  ASSIGN_OR_RETURN(moe.experts_,
                   Experts::Load(loader, group, module, stream, spec, placement, moe.riders_));
  return moe;
}

absl::Status Moe::AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden) const {
  const Scratch::Scope scope(pass.scratch);
  return placement_ == ExpertPlacement::kAllToAll ? AddOnShares(pass, x, hidden)
                                                  : AddOnAllTokens(pass, x, hidden);
}

absl::Status Moe::AddOnAllTokens(const Pass& pass, const at::Tensor& x,
                                 const at::Tensor& hidden) const {
  const int64_t slots = spec_.top_k + riders_;
  const at::Tensor experts = pass.scratch.Take({x.size(0), slots}, at::kInt);
  const at::Tensor weights = pass.scratch.Take({x.size(0), slots}, at::kFloat);
  const at::Tensor pairs = pass.scratch.Take({x.size(0) * slots, x.size(1)});
  const Range routed{0, spec_.top_k};
  Route(pass, x, Columns(experts, routed), Columns(weights, routed));
  CountExperts(pass, Columns(experts, routed), spec_.experts);
  if (riders_ > 0) {
    Columns(experts, {routed.end, slots}).copy_(rider_ids_);
    Columns(weights, {routed.end, slots}).copy_(SharedGate(pass, x));
  }
  if (shared_) RETURN_IF_ERROR(shared_->AddTo(pass, x, hidden, SharedGate(pass, x)));
  experts_.Forward(pass, x, experts, weights, pairs);
  // Only rank 0 keeps the residual. A shared expert has seen to that already.
  pass.kernels.SumPairs(pairs, /*accumulate=*/shared_.has_value() || group_->rank() == 0, hidden);
  return group_->AllReduce(hidden);
}

absl::Status Moe::AddOnShares(const Pass& pass, const at::Tensor& x,
                              const at::Tensor& hidden) const {
  const int ranks = group_->size();
  const int64_t tokens = x.size(0);
  const Range share = TokenShare(tokens, group_->rank(), ranks);
  const auto own_rows = [&](const at::Tensor& all) { return Rows(all, share); };

  if (shared_ && tokens < kMinTokensForFullWeights * ranks) {
    RETURN_IF_ERROR(shared_->AddTo(pass, x, hidden, SharedGate(pass, x)));
  } else if (shared_) {
    const Pass own = pass.Narrow(share);
    shared_->AddToAlone(own, own_rows(x), own_rows(hidden), SharedGate(own, own_rows(x)));
  }

  const at::Tensor pairs = pass.scratch.Take({share.size() * spec_.top_k, x.size(1)});
  RETURN_IF_ERROR(Dispatch(pass, x, share, pairs));
  pass.kernels.SumPairs(pairs, /*accumulate=*/true, own_rows(hidden));

  const at::Tensor mine = pass.scratch.Take({CeilDiv(tokens, ranks), x.size(1)});
  const at::Tensor all = pass.scratch.Take({ranks, mine.size(0), x.size(1)});
  mine.narrow(0, 0, share.size()).copy_(own_rows(hidden));
  RETURN_IF_ERROR(group_->AllGather(mine, all));
  hidden.copy_(all.flatten(0, 1).narrow(0, 0, tokens));
  return absl::OkStatus();
}

absl::Status Moe::Dispatch(const Pass& pass, const at::Tensor& x, Range share,
                           const at::Tensor& pairs) const {
  const int ranks = group_->size();
  const int64_t top_k = spec_.top_k;
  Scratch& scratch = pass.scratch;
  const Scratch::Scope scope(scratch);
  const at::Tensor own_x = Rows(x, share);

  // Experts and weights travel together, and tell every rank what all will send.
  const at::Tensor mine = scratch.Take({CeilDiv(x.size(0), ranks), 2 * top_k}, at::kInt);
  const at::Tensor all = scratch.Take({ranks, mine.size(0), 2 * top_k}, at::kInt);
  const auto experts_in = [&](const at::Tensor& routes, int64_t rows) {
    return Columns(routes.narrow(0, 0, rows), {0, top_k});
  };
  const auto weights_in = [&](const at::Tensor& routes, int64_t rows) {
    return Columns(routes.view(at::kFloat).narrow(0, 0, rows), {top_k, 2 * top_k});
  };
  Route(pass.Narrow(share), own_x, experts_in(mine, share.size()), weights_in(mine, share.size()));
  RETURN_IF_ERROR(group_->AllGather(mine, all));
  const at::Tensor experts = experts_in(all.flatten(0, 1), x.size(0)).contiguous().flatten();
  const at::Tensor weights = weights_in(all.flatten(0, 1), x.size(0)).flatten();
  CountExperts(pass, experts, spec_.experts);

  const at::Tensor picks = experts.cpu();
  const ExpertDispatch plan =
      PlanDispatch({picks.data_ptr<int32_t>(), static_cast<size_t>(picks.numel())}, top_k,
                   spec_.experts, group_->rank(), ranks);
  const at::Tensor sent = own_x.index_select(0, scratch.Upload(plan.sent_tokens));
  const at::Tensor received = scratch.Take({std::ssize(plan.received_pairs), x.size(1)});
  const at::Tensor answers = scratch.Take(received.sizes());
  RETURN_IF_ERROR(group_->AllToAll(sent, plan.sent_counts, received, plan.received_counts));
  const at::Tensor arrived = scratch.Upload(plan.received_pairs);
  experts_.Forward(pass.Select(plan.received_tokens), received,
                   experts.index_select(0, arrived).unsqueeze(1), weights.index_select(0, arrived),
                   answers);
  RETURN_IF_ERROR(group_->AllToAll(answers, plan.received_counts, sent, plan.sent_counts));
  pairs.index_copy_(0, scratch.Upload(plan.sent_pairs).to(at::kLong), sent);
  return absl::OkStatus();
}

void Moe::Route(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
                const at::Tensor& weights) const {
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor logits = pass.scratch.Take({x.size(0), spec_.experts}, at::kFloat);
  router_.Score(pass, x, {}, logits);
  pass.kernels.Route(logits, spec_.renormalize, experts, weights);
}

at::Tensor Moe::SharedGate(const Pass& pass, const at::Tensor& x) const {
  at::Tensor gate = pass.scratch.Take({x.size(0), 1}, at::kFloat);
  shared_gate_.Score(pass, x, {.activation = Activation::kSigmoid}, gate);
  return gate;
}

}  // namespace loraplex
