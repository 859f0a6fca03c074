#ifndef LORAPLEX_BACKENDS_LAYERS_LATENT_ATTENTION_H_
#define LORAPLEX_BACKENDS_LAYERS_LATENT_ATTENTION_H_

#include <optional>
#include <string>

#include "backends/layers/attention.h"

namespace loraplex {

// LatentAttention is attention over a cache of latents, split by head. Every rank holds the whole
// cache.
//
// It never expands a cached latent into keys and values. A head's query is taken into the latent's
// space by the transpose of that head's key rows, and its result leaves it through the value rows.
// Both are grouped products with an expert for each head, so an adapter on the expansion applies as
// it does anywhere else.
class LatentAttention {
 public:
  // `group` must outlive the layer, and have no more ranks than there are heads.
  static absl::StatusOr<LatentAttention> Load(Loader& loader, Group& group,
                                              const LatentAttentionSpec& spec);

  const HeadShape& shape() const { return shape_; }

  // Does as Attention::Forward.
  absl::Status Forward(const Pass& pass, const Attention::Context& context, const at::Tensor& x,
                       const Epilogue& epilogue, const at::Tensor& out) const;

 private:
  struct Bottleneck {
    ColumnLinear down;
    RmsNorm norm;
  };

  absl::Status LoadExpansion(Loader& loader, const LinearSpec& expansion);
  // Writes a row for each of the heads of each row of `x`: its rotary elements, then its plain
  // ones.
  absl::Status Queries(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const;
  // `plain_queries` is [rows, heads, plain_dim].
  void ApplyKeyGains(const Pass& pass, const at::Tensor& plain_queries) const;

  ScoreRule scores_;
  HeadShape shape_;
  Range heads_;
  int64_t plain_dim_ = 0;
  int64_t value_dim_ = 0;
  std::optional<Bottleneck> bottleneck_;
  ColumnLinear queries_;
  ColumnLinear compression_;
  RmsNorm latent_norm_;
  std::string expansion_module_;
  Projection into_latent_;
  Projection out_of_latent_;
  // This numbers the rank's heads from 0, as int32.
  at::Tensor head_ids_;
  RowLinear output_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_LATENT_ATTENTION_H_
