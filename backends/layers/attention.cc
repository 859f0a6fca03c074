#include "backends/layers/attention.h"

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<Attention> Attention::Load(Loader& loader, Group& group, const AttentionSpec& spec) {
  const int64_t per_kv_head = spec.heads / spec.kv_heads;
  const Range heads = Split(spec.heads, group.rank(), group.size());
  const Range kv_heads{heads.begin / per_kv_head, CeilDiv(heads.end, per_kv_head)};
  const auto columns_of = [&](Range own) {
    return Range{own.begin * spec.head_dim, own.end * spec.head_dim};
  };
  const Range queries = columns_of(heads), keys = columns_of(kv_heads);

  Attention layer;
  layer.scores_ = spec.scores;
  layer.shape_ = {.heads = heads.size(),
                  .kv_heads = kv_heads.size(),
                  .head_dim = spec.head_dim,
                  .group = per_kv_head,
                  .first_in_group = heads.begin % per_kv_head};
  // The rotation adds the bias on its way, unless a norm comes between.
  ASSIGN_OR_RETURN(layer.qkv_,
                   ColumnLinear::Load(
                       loader, group,
                       {.parts = {{spec.queries, queries}, {spec.keys, keys}, {spec.values, keys}},
                        .skip_bias = !spec.query_norm}));
  if (spec.query_norm) {
    const Range new_keys = columns_of({CeilDiv(heads.begin, per_kv_head), kv_heads.end});
    ASSIGN_OR_RETURN(layer.norms_, QueryKeyNorms::Load(loader, group, spec, {queries, queries},
                                                       {keys, new_keys}));
  }
  ASSIGN_OR_RETURN(layer.output_, RowLinear::Load(loader, group, {spec.output, queries}));
  return layer;
}

absl::Status Attention::Forward(const Pass& pass, const Context& context, const at::Tensor& x,
                                const Epilogue& epilogue, const at::Tensor& out) const {
  const int64_t query_width = shape_.heads * shape_.head_dim;
  const int64_t key_width = shape_.kv_heads * shape_.head_dim;
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor qkv = pass.scratch.Take({x.size(0), query_width + 2 * key_width});
  const at::Tensor attended = pass.scratch.Take({x.size(0), query_width});
  RETURN_IF_ERROR(qkv_.Forward(pass, qkv_.Prepare(pass, x), {}, qkv));
  if (norms_) RETURN_IF_ERROR(norms_->Forward(pass, qkv));
  pass.kernels.RotateAndStore(qkv, qkv_.unadded_bias(), context.rotation, context.plan,
                              context.cache);
  pass.kernels.Attend(qkv, context.plan, context.cache, scores_, attended);
  return output_.Forward(pass, output_.Prepare(pass, attended), epilogue, out);
}

}  // namespace loraplex
