#ifndef LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_
#define LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "backends/layers/loader.h"
#include "backends/layers/pass.h"

namespace loraplex {

// An RmsNorm normalizes each run of its width on its own, so it serves heads as well as rows. Its
// weight is whole on every rank, and an adapter may bring its own.
class RmsNorm {
 public:
  static absl::StatusOr<RmsNorm> Load(Loader& loader, const NormSpec& spec);

  int64_t width() const { return weight_.numel(); }

  // `out` may be `x`.
  void Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& out) const;

  // Calls `produce`, which writes `x`, and normalizes that into another tensor `out`. The kernel
  // that writes `x` may do both at once, if it is handed the offer.
  absl::Status After(const Pass& pass, absl::FunctionRef<absl::Status(FollowingNorm*)> produce,
                     const at::Tensor& x, const at::Tensor& out) const;

  // Normalizes `x` in place, where it holds only the columns `share` of the norm's width. `squares`
  // is [ranks, rows], and sums to each whole row's squares.
  void ForwardShare(const Pass& pass, const at::Tensor& x, Range share,
                    const at::Tensor& squares) const;

 private:
  // Calls visit(rows, weight) for each run of rows, with null where the base's weight holds.
  template <typename Visit>
  void ForEachWeight(const Pass& pass, int64_t rows, const Visit& visit) const;
  void Apply(const Pass& pass, const at::Tensor& x, const at::Tensor& out, bool base_done) const;

  std::string module_;
  at::Tensor weight_;
  float epsilon_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_RMS_NORM_H_
