#ifndef LORAPLEX_BACKENDS_LAYERS_MOE_H_
#define LORAPLEX_BACKENDS_LAYERS_MOE_H_

#include <optional>
#include <string>

#include "backends/layers/expert_use.h"
#include "backends/layers/experts.h"
#include "backends/layers/mlp.h"

namespace loraplex {

// A Moe is a mixture of experts with an optional shared expert. The router is whole on every rank.
class Moe {
 public:
  // `group` must outlive the layer. With whole experts it has no more ranks than there are experts.
  // `scale` multiplies its output.
  static absl::StatusOr<Moe> Load(Loader& loader, Group& group, const MoeSpec& spec,
                                  ExpertPlacement placement, float scale);

  // Adds the mixture of `x` to `hidden`, and counts the picked experts in `use` unless that is
  // null. Every rank holds all tokens before and after.
  absl::Status AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                     ExpertUse* use) const;

 private:
  // A Router is a projection that is whole on every rank, and that an adapter may replace.
  struct Router {
    std::string module;
    Projection projection;

    static absl::StatusOr<Router> Load(Loader& loader, const LinearSpec& spec);
    void Score(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
               const at::Tensor& out) const;
  };

  // Routed and shared experts sum on each rank, and are reduced once.
  absl::Status AddOnAllTokens(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                              ExpertUse* use) const;
  // Each rank routes a share of the tokens, and the shares are gathered.
  absl::Status AddOnShares(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden,
                           ExpertUse* use) const;
  // Sends this rank's share to its experts, and fills `pairs` with their answers.
  absl::Status Dispatch(const Pass& pass, const at::Tensor& x, Range share, const at::Tensor& pairs,
                        ExpertUse* use) const;

  void Route(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
             const at::Tensor& weights) const;
  // Returns the shared expert's weight for each token, in scratch memory.
  at::Tensor SharedWeights(const Pass& pass, const at::Tensor& x) const;
  // Returns the epilogue with which the shared expert's own layer adds to `hidden`.
  Epilogue SharedEpilogue(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden) const;

  Group* group_ = nullptr;
  MoeSpec spec_;
  ExpertPlacement placement_ = ExpertPlacement::kSliced;
  float scale_ = 1;
  Router router_;
  Experts experts_;
  std::optional<Router> shared_gate_;
  // The shared expert is either this many more experts of the grouped GEMM, or a layer of its own.
  int64_t shared_slices_ = 0;
  at::Tensor shared_slice_ids_;
  std::optional<Mlp> shared_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_MOE_H_
