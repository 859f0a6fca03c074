#ifndef LORAPLEX_BACKENDS_LAYERS_EXPERTS_H_
#define LORAPLEX_BACKENDS_LAYERS_EXPERTS_H_

#include <string>

#include "backends/collectives/group.h"
#include "backends/layers/projection.h"
#include "backends/layers/specs.h"

namespace loraplex {

// One rank's experts, as two grouped GEMMs. It uses no collective.
class Experts {
 public:
  // `module` is the mixture's. `riders` more experts, numbered after the routed ones, are
  // consecutive slices of the shared expert; they need kSliced.
  static absl::StatusOr<Experts> Load(Loader& loader, const Group& group, const std::string& module,
                                      const StreamSpec& stream, const MoeSpec& spec,
                                      ExpertPlacement placement, int64_t riders);

  // For each token of `x` and each of its slots in `experts` and `weights`, writes a row of
  // `pairs`: this rank's part of the expert's weighted output.
  void Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
               const at::Tensor& weights, const at::Tensor& pairs) const;

 private:
  int64_t first_expert_ = 0;
  float residual_scale_ = 1;
  Projection gate_up_;
  Projection down_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_EXPERTS_H_
