#include "backends/layers/rms_norm.h"

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<RmsNorm> RmsNorm::Load(Loader& loader, const std::string& module, int64_t width,
                                      float epsilon) {
  RmsNorm norm;
  norm.module_ = module;
  ASSIGN_OR_RETURN(norm.weight_, loader.ReadNorm(module, width));
  norm.epsilon_ = epsilon;
  return norm;
}

void RmsNorm::Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const {
  pass.ForEachVariant<const at::Tensor*>(
      x.size(0), nullptr, [&](const Adapter& adapter) { return adapter.norm(module_); },
      [&](Range rows, const at::Tensor* weight) {
        pass.kernels.RmsNorm(Rows(x, rows), weight ? *weight : weight_, epsilon_, Rows(out, rows));
      });
}

}  // namespace loraplex
