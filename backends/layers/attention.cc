#include "backends/layers/attention.h"

#include <cmath>

#include "ATen/ops/empty.h"
#include "common/status_macros.h"

namespace loraplex {

at::Tensor RotaryAngles(const RotarySpec& spec, std::span<const int32_t> positions) {
  const int64_t half = std::ssize(spec.frequencies);
  const at::Tensor angles = at::empty({std::ssize(positions), 2 * half}, at::kFloat);
  float* row = angles.data_ptr<float>();
  for (const int32_t position : positions) {
    for (int64_t i = 0; i < half; ++i) {
      // Rounded to float32 first, as in transformers.
      const float angle = static_cast<float>(position) * spec.frequencies[i];
      row[i] = std::cos(angle) * spec.amplitude;
      row[half + i] = std::sin(angle) * spec.amplitude;
    }
    row += 2 * half;
  }
  return angles;
}

absl::StatusOr<Attention> Attention::Load(Loader& loader, Group& group, const std::string& module,
                                          const StreamSpec& stream, const AttentionSpec& spec) {
  const int64_t per_kv_head = spec.heads / spec.kv_heads;
  const Range heads = Split(spec.heads, group.rank(), group.size());
  const Range kv_heads{heads.begin / per_kv_head, CeilDiv(heads.end, per_kv_head)};
  const auto part = [&](const char* name, int64_t total, Range own) {
    return ColumnLinear::Part{module + name, total * spec.head_dim,
                              Range{own.begin * spec.head_dim, own.end * spec.head_dim}};
  };
  const ColumnLinear::Part queries = part(".q_proj", spec.heads, heads);

  Attention layer;
  layer.spec_ = spec;
  layer.residual_scale_ = stream.residual_scale;
  layer.shape_ = {.heads = heads.size(),
                  .kv_heads = kv_heads.size(),
                  .head_dim = spec.head_dim,
                  .group = per_kv_head,
                  .first_in_group = heads.begin % per_kv_head};
  // The rotation adds the bias on its way, unless a norm comes between.
  ASSIGN_OR_RETURN(layer.qkv_,
                   ColumnLinear::Load(loader, group,
                                      {.parts = {queries, part(".k_proj", spec.kv_heads, kv_heads),
                                                 part(".v_proj", spec.kv_heads, kv_heads)},
                                       .inputs = stream.hidden,
                                       .bias = spec.qkv_bias,
                                       .skip_bias = !spec.qk_norm}));
  if (spec.qk_norm) {
    ASSIGN_OR_RETURN(layer.query_norm_,
                     RmsNorm::Load(loader, module + ".q_norm", spec.head_dim, stream.norm_epsilon));
    ASSIGN_OR_RETURN(layer.key_norm_,
                     RmsNorm::Load(loader, module + ".k_norm", spec.head_dim, stream.norm_epsilon));
  }
  ASSIGN_OR_RETURN(layer.output_, RowLinear::Load(loader, group,
                                                  {.module = module + ".o_proj",
                                                   .outputs = stream.hidden,
                                                   .inputs = queries.outputs,
                                                   .share = queries.share,
                                                   .bias = spec.output_bias}));
  return layer;
}

absl::Status Attention::AddTo(const Pass& pass, const StepPlan& plan, const at::Tensor& angles,
                              const KvCache& cache, const at::Tensor& x, const at::Tensor& hidden,
                              FollowingNorm* norm) const {
  const int64_t query_width = shape_.heads * shape_.head_dim;
  const int64_t key_width = shape_.kv_heads * shape_.head_dim;
  const Scratch::Scope scope(pass.scratch);
  const at::Tensor qkv = pass.scratch.Take({x.size(0), query_width + 2 * key_width});
  const at::Tensor attended = pass.scratch.Take({x.size(0), query_width});

  RETURN_IF_ERROR(qkv_.Forward(pass, qkv_.Prepare(pass, x), {}, qkv));
  if (spec_.qk_norm) {
    const at::Tensor queries = qkv.narrow(1, 0, query_width);
    const at::Tensor keys = qkv.narrow(1, query_width, key_width);
    query_norm_->Forward(pass, queries, queries);
    key_norm_->Forward(pass, keys, keys);
  }
  pass.kernels.RotateAndStore(qkv, qkv_.unadded_bias(), angles, plan, cache);
  pass.kernels.Attend(qkv, plan, cache, spec_.window, spec_.scale, attended);
  return output_.Forward(pass, output_.Prepare(pass, attended),
                         {.scale = residual_scale_, .residual = hidden, .norm = norm}, hidden);
}

}  // namespace loraplex
