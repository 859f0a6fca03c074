#ifndef LORAPLEX_BACKENDS_LAYERS_MLP_H_
#define LORAPLEX_BACKENDS_LAYERS_MLP_H_

#include <optional>
#include <string>

#include "backends/layers/column_linear.h"
#include "backends/layers/row_linear.h"
#include "backends/layers/specs.h"

namespace loraplex {

// down(silu(gate(x)) * up(x)), split along its width.
//
// Gate and up are one merged layer with SwiGLU fused in when the checkpoint stores them alike, and
// two layers otherwise. The two forms give the same bits.
class Mlp {
 public:
  // As in RowLinear.
  struct Options {
    bool skip_reduce = false;
    bool full_weights = false;
  };

  // `group` must outlive the layer.
  static absl::StatusOr<Mlp> Load(Loader& loader, Group& group, const std::string& module,
                                  const StreamSpec& stream, const MlpSpec& spec, Options options);

  // hidden += row_scale * mlp(x), where `row_scale` is optional. With skip_reduce, `hidden` becomes
  // this rank's part of that sum.
  absl::Status AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                     const at::Tensor& row_scale = {}, FollowingNorm* norm = nullptr) const;

  // The same with no other rank's help, and the same bits. Needs full_weights.
  void AddToAlone(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                  const at::Tensor& row_scale) const;

  bool merged() const { return !gate_.has_value(); }

 private:
  int64_t width_ = 0;
  int64_t own_width_ = 0;
  float residual_scale_ = 1;
  std::optional<ColumnLinear> gate_;
  // Holds the gate too, when merged.
  ColumnLinear up_;
  RowLinear down_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_MLP_H_
