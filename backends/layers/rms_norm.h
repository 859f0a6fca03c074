#ifndef LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_
#define LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_

#include <string>

#include "backends/layers/projection.h"
#include "common/status_macros.h"

namespace loraplex {

// Whole on every rank. Normalizes each run of `width` columns, so it serves heads as well as rows.
class RmsNorm {
 public:
  static absl::StatusOr<RmsNorm> Load(Loader& loader, const std::string& module, int64_t width,
                                      float epsilon) {
    RmsNorm norm;
    ASSIGN_OR_RETURN(norm.weight_, loader.ReadVector(module + ".weight", width, {0, width}));
    norm.epsilon_ = epsilon;
    return norm;
  }

  // `out` may be `x`.
  void Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const {
    pass.kernels.RmsNorm(x, weight_, epsilon_, out);
  }

 private:
  at::Tensor weight_;
  float epsilon_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_
