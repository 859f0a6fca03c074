#include "backends/layers/latent_attention.h"

#include <utility>
#include <vector>

#include "ATen/ops/arange.h"
#include "backends/layers/row_pieces.h"
#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<LatentAttention> LatentAttention::Load(Loader& loader, Group& group,
                                                      const LatentAttentionSpec& spec) {
  LatentAttention layer;
  layer.scores_ = spec.scores;
  layer.heads_ = Split(spec.heads, group.rank(), group.size());
  layer.shape_ = {.heads = layer.heads_.size(),
                  .kv_heads = 1,
                  .head_dim = spec.rotary_dim + spec.latent(),
                  .group = layer.heads_.size(),
                  .latent = spec.latent()};
  layer.plain_dim_ = spec.plain_dim;
  layer.value_dim_ = spec.value_dim;
  if (const auto& bottleneck = spec.query_bottleneck) {
    Bottleneck& loaded = layer.bottleneck_.emplace(Bottleneck{});
    ASSIGN_OR_RETURN(loaded.down, ColumnLinear::LoadWhole(loader, group, bottleneck->down));
    ASSIGN_OR_RETURN(loaded.norm, RmsNorm::Load(loader, bottleneck->norm));
  }
  const Range queries = Times(layer.heads_, spec.rotary_dim + spec.plain_dim);
  ASSIGN_OR_RETURN(layer.queries_,
                   ColumnLinear::Load(loader, group, {.parts = {{spec.queries, queries}}}));
  ASSIGN_OR_RETURN(layer.compression_, ColumnLinear::LoadWhole(loader, group, spec.compression));
  ASSIGN_OR_RETURN(layer.latent_norm_, RmsNorm::Load(loader, spec.latent_norm));
  RETURN_IF_ERROR(layer.LoadExpansion(loader, spec.expansion));
  ASSIGN_OR_RETURN(
      layer.output_,
      RowLinear::Load(loader, group, {spec.output, Times(layer.heads_, spec.value_dim)}));
  return layer;
}

// A quantized matrix has its scales by output, so its transpose would be no such matrix.
absl::Status LatentAttention::LoadExpansion(Loader& loader, const LinearSpec& expansion) {
  std::vector<MatrixSlice> keys;
  std::vector<MatrixSlice> values;
  const Range latent{0, expansion.inputs};
  for (int64_t head = heads_.begin; head < heads_.end; ++head) {
    const Range rows = Times({head, head + 1}, plain_dim_ + value_dim_);
    keys.push_back(expansion.Slice({rows.begin, rows.begin + plain_dim_}, latent));
    keys.back().transposed = true;
    values.push_back(expansion.Slice({rows.begin + plain_dim_, rows.end}, latent));
  }
  expansion_module_ = expansion.module;
  ASSIGN_OR_RETURN(into_latent_, Projection::Load(loader, std::move(keys), {.as_floats = true}));
  ASSIGN_OR_RETURN(out_of_latent_,
                   Projection::Load(loader, std::move(values), {.as_floats = true}));
  head_ids_ = at::arange(heads_.size(), loader.kernels.activations().dtype(at::kInt));
  return absl::OkStatus();
}

absl::Status LatentAttention::Forward(const Pass& pass, const Attention::Context& context,
                                      const at::Tensor& x, const Epilogue& epilogue,
                                      const at::Tensor& out) const {
  const int64_t rows = x.size(0), heads = shape_.heads, latent = shape_.latent;
  const int64_t rotary_dim = shape_.head_dim - latent;
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor every_head = pass.scratch.Take({rows, heads}, at::kInt).copy_(head_ids_);
  const at::Tensor queries = pass.scratch.Take({rows * heads, rotary_dim + plain_dim_});
  const at::Tensor latents = pass.scratch.Take({rows * heads, latent});
  const at::Tensor qk = pass.scratch.Take({rows, (heads + 1) * shape_.head_dim});
  const at::Tensor values = pass.scratch.Take({rows * heads, value_dim_});
  const auto by_head = [&](const at::Tensor& pairs) { return pairs.unflatten(0, {rows, heads}); };

  RETURN_IF_ERROR(Queries(pass, x, queries));
  const at::Tensor plain = Columns(queries, {rotary_dim, queries.size(1)});
  ApplyKeyGains(pass, by_head(plain));
  into_latent_.Apply(pass, {.x = plain, .experts = every_head}, {}, latents);
  const at::Tensor whole_queries = qk.unflatten(1, {heads + 1, -1}).narrow(1, 0, heads);
  CopyRows(by_head(Columns(queries, {0, rotary_dim})), whole_queries.narrow(2, 0, rotary_dim));
  CopyRows(by_head(latents), whole_queries.narrow(2, rotary_dim, latent));

  const at::Tensor key = Columns(qk, {heads * shape_.head_dim, qk.size(1)});
  RETURN_IF_ERROR(compression_.Forward(pass, compression_.Prepare(pass, x), {}, key));
  const at::Tensor own_latent = Columns(key, {rotary_dim, shape_.head_dim});
  latent_norm_.Forward(pass, own_latent, own_latent);

  pass.kernels.RotateAndStore(qk, /*bias=*/{}, context.rotation, context.plan, context.cache);
  pass.kernels.Attend(qk, context.plan, context.cache, scores_, /*sinks=*/{},
                      by_head(latents).flatten(1));
  out_of_latent_.Apply(pass, {.x = latents, .experts = every_head, .same_experts = true}, {},
                       values);
  return output_.Forward(pass, output_.Prepare(pass, by_head(values).flatten(1)), epilogue, out);
}

absl::Status LatentAttention::Queries(const Pass& pass, const at::Tensor& x,
                                      const at::Tensor& out) const {
  const Scratch::Scope scope(pass.scratch);
  at::Tensor source = x;
  if (bottleneck_) {
    const auto& [down, norm] = *bottleneck_;
    source = pass.scratch.Take({x.size(0), norm.width()});
    RETURN_IF_ERROR(down.Forward(pass, down.Prepare(pass, x), {}, source));
    norm.Forward(pass, source, source);
  }
  return queries_.Forward(pass, queries_.Prepare(pass, source), {}, out.view({x.size(0), -1}));
}

// DoRA multiplies each element of a key, which is the same to a score as multiplying the query's.
void LatentAttention::ApplyKeyGains(const Pass& pass, const at::Tensor& plain_queries) const {
  pass.rows.ForEachVariant<const at::Tensor*>(
      plain_queries.size(0), nullptr,
      [&](const Adapter& adapter) { return adapter.vector(expansion_module_); },
      [&](Range rows, const at::Tensor* gains) {
        if (gains == nullptr) return;
        const at::Tensor own = Rows(gains->view({-1, plain_dim_ + value_dim_}), heads_);
        const at::Tensor run = Rows(plain_queries, rows), of_keys = Columns(own, {0, plain_dim_});
        ForRowPieces(run, [&](Range piece) { Rows(run, piece).mul_(of_keys); });
      });
}

}  // namespace loraplex
