#ifndef LORAPLEX_BACKENDS_LAYERS_ATTENTION_H_
#define LORAPLEX_BACKENDS_LAYERS_ATTENTION_H_

#include <optional>
#include <string>

#include "backends/layers/column_linear.h"
#include "backends/layers/rms_norm.h"
#include "backends/layers/row_linear.h"
#include "backends/layers/specs.h"

namespace loraplex {

// The cosines and sines of each position, as Kernels::RotateAndStore takes them, on the CPU.
at::Tensor RotaryAngles(const RotarySpec& spec, std::span<const int32_t> positions);

// Grouped-query attention, split by query head. A rank holds every KV head that its queries read,
// so head counts need not divide evenly, and a KV head is replicated where ranks share it.
class Attention {
 public:
  // `group` must outlive the layer, and have no more ranks than there are heads.
  static absl::StatusOr<Attention> Load(Loader& loader, Group& group, const std::string& module,
                                        const StreamSpec& stream, const AttentionSpec& spec);

  const HeadShape& shape() const { return shape_; }

  // Writes the KV of the plan's rows, and adds the attention of `x` to `hidden`.
  absl::Status AddTo(const Pass& pass, const StepPlan& plan, const at::Tensor& angles,
                     const KvCache& cache, const at::Tensor& x, const at::Tensor& hidden,
                     FollowingNorm* norm = nullptr) const;

 private:
  AttentionSpec spec_;
  float residual_scale_ = 1;
  HeadShape shape_;
  ColumnLinear qkv_;
  std::optional<RmsNorm> query_norm_;
  std::optional<RmsNorm> key_norm_;
  RowLinear output_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ATTENTION_H_
