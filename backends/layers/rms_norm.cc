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
  Apply(pass, x, out, /*base_done=*/false);
}

absl::Status RmsNorm::After(const Pass& pass,
                            absl::FunctionRef<absl::Status(FollowingNorm*)> produce,
                            const at::Tensor& x, const at::Tensor& out) const {
  FollowingNorm offer{weight_, epsilon_, out};
  RETURN_IF_ERROR(produce(&offer));
  Apply(pass, x, out, offer.done);
  return absl::OkStatus();
}

void RmsNorm::Apply(const Pass& pass, const at::Tensor& x, const at::Tensor& out,
                    bool base_done) const {
  pass.ForEachVariant<const at::Tensor*>(
      x.size(0), nullptr, [&](const Adapter& adapter) { return adapter.norm(module_); },
      [&](Range rows, const at::Tensor* weight) {
        if (base_done && weight == nullptr) return;
        pass.kernels.RmsNorm(Rows(x, rows), weight ? *weight : weight_, epsilon_, Rows(out, rows));
      });
}

}  // namespace loraplex
