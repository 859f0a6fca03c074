#ifndef LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_
#define LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "backends/layers/projection.h"

namespace loraplex {

// Whole on every rank. Normalizes each run of `width` columns, so it serves heads as well as rows.
// An adapter may bring its own weight.
class RmsNorm {
 public:
  static absl::StatusOr<RmsNorm> Load(Loader& loader, const std::string& module, int64_t width,
                                      float epsilon);

  // `out` may be `x`.
  void Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const;

  // Calls `produce`, which writes `x`, and normalizes that into another tensor `out`. The kernel
  // that writes `x` may do both at once, if it is handed the offer.
  absl::Status After(const Pass& pass, absl::FunctionRef<absl::Status(FollowingNorm*)> produce,
                     const at::Tensor& x, const at::Tensor& out) const;

 private:
  void Apply(const Pass& pass, const at::Tensor& x, const at::Tensor& out, bool base_done) const;

  std::string module_;
  at::Tensor weight_;
  float epsilon_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_
