#ifndef LORAPLEX_BACKENDS_LAYERS_MLP_H_
#define LORAPLEX_BACKENDS_LAYERS_MLP_H_

#include <optional>

#include "backends/layers/column_linear.h"
#include "backends/layers/row_linear.h"

namespace loraplex {

// An Mlp is down(activation(gate(x), up(x))), split along its width.
//
// Gate and up are one merged layer with the activation fused in when the checkpoint stores them
// alike, and two layers otherwise. The two forms give the same bits.
class Mlp {
 public:
  // These mean what they do in RowLinear::Options.
  struct Options {
    bool skip_reduce = false;
    bool full_weights = false;
  };

  // `group` must outlive the layer.
  static absl::StatusOr<Mlp> Load(Loader& loader, Group& group, const MlpSpec& spec,
                                  Options options);

  // Writes the MLP of `x` as RowLinear::Forward does. With skip_reduce, `out` becomes this rank's
  // part of the sum.
  absl::Status Forward(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
                       const at::Tensor& out) const;

  // Gives the same bits with no other rank's help. It needs full_weights.
  void ForwardAlone(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
                    const at::Tensor& out) const;

  bool merged() const { return !gate_.has_value(); }

 private:
  // Returns the epilogue of `up_`, for which `wide` holds the gate's outputs if they are apart.
  Epilogue Gating(const at::Tensor& wide) const {
    return {.activation = activation_, .gate = gate_ ? wide : at::Tensor()};
  }

  int64_t width_ = 0;
  int64_t own_width_ = 0;
  Activation activation_ = Activation::kSwiGlu;
  std::optional<ColumnLinear> gate_;
  // This holds the gate too, when they are merged.
  ColumnLinear up_;
  RowLinear down_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_MLP_H_
