#include "backends/layers/rms_norm.h"

#include "common/status_macros.h"

namespace loraplex {

absl::StatusOr<RmsNorm> RmsNorm::Load(Loader& loader, const NormSpec& spec) {
  RmsNorm norm;
  norm.module_ = spec.module;
  ASSIGN_OR_RETURN(norm.weight_, loader.ReadNorm(spec));
  norm.epsilon_ = spec.epsilon;
  return norm;
}

template <typename Visit>
void RmsNorm::ForEachWeight(const Pass& pass, int64_t rows, const Visit& visit) const {
  pass.rows.ForEachVariant<const at::Tensor*>(
      rows, nullptr, [&](const Adapter& adapter) { return adapter.vector(module_); }, visit);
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
  ForEachWeight(pass, x.size(0), [&](Range rows, const at::Tensor* weight) {
    if (base_done && weight == nullptr) return;
    pass.kernels.RmsNorm(Rows(x, rows), weight ? *weight : weight_, epsilon_, Rows(out, rows));
  });
}

void RmsNorm::ForwardShare(const Pass& pass, const at::Tensor& x, Range share,
                           const at::Tensor& squares) const {
  ForEachWeight(pass, x.size(0), [&](Range rows, const at::Tensor* weight) {
    pass.kernels.RmsNormOfShare(Rows(x, rows), Columns(squares, rows), width(),
                                Rows(weight ? *weight : weight_, share), epsilon_);
  });
}

}  // namespace loraplex
