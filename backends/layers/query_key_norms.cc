#include "backends/layers/query_key_norms.h"

#include <algorithm>

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<QueryKeyNorms> QueryKeyNorms::Load(Loader& loader, Group& group,
                                                  const AttentionSpec& spec, HeadShare queries,
                                                  HeadShare keys) {
  QueryKeyNorms layer;
  layer.group_ = &group;
  layer.parts_.push_back({.share = queries});
  ASSIGN_OR_RETURN(layer.parts_.back().norm, RmsNorm::Load(loader, spec.query_norm.value()));
  if (!spec.kv_layer) {
    layer.parts_.push_back({.share = keys, .first_column = queries.held.size()});
    ASSIGN_OR_RETURN(layer.parts_.back().norm, RmsNorm::Load(loader, spec.key_norm.value()));
  }
  for (Part& part : layer.parts_) {
    part.spans_ranks = group.size() > 1 && part.norm.width() > spec.head_dim;
  }
  return layer;
}

absl::Status QueryKeyNorms::Forward(const Pass& pass, const at::Tensor& qkv) const {
  const Scratch::Scope scope(pass.scratch);
  const int64_t count = std::ssize(parts_);
  at::Tensor squares;
  if (std::ranges::any_of(parts_, &Part::spans_ranks)) {
    const at::Tensor mine = pass.scratch.Take({qkv.size(0), count}, at::kFloat);
    squares = pass.scratch.Take({group_->size(), qkv.size(0), count}, at::kFloat);
    for (int64_t i = 0; i < count; ++i) {
      pass.kernels.SumSquares(parts_[i].In(qkv, parts_[i].share.counted), mine.narrow(1, i, 1));
    }
    RETURN_IF_ERROR(group_->AllGather(mine, squares));
  }
  for (int64_t i = 0; i < count; ++i) {
    const Part& part = parts_[i];
    const at::Tensor heads = part.In(qkv, part.share.held);
    if (part.spans_ranks) {
      part.norm.ForwardShare(pass, heads, part.share.held, squares.select(2, i));
    } else {
      part.norm.Forward(pass, heads, heads);
    }
  }
  return absl::OkStatus();
}

}  // namespace loraplex
