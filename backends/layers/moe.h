#ifndef LORAPLEX_BACKENDS_LAYERS_MOE_H_
#define LORAPLEX_BACKENDS_LAYERS_MOE_H_

#include <optional>

#include "backends/layers/expert_use.h"
#include "backends/layers/experts.h"
#include "backends/layers/mlp.h"
#include "backends/layers/router.h"

namespace loraplex {

// A Moe is a mixture of experts with an optional shared expert. The router is whole on every rank.
class Moe {
 public:
  // An Input holds what the experts read, and what the router does. They are usually the same.
  struct Input {
    const at::Tensor& x;
    const at::Tensor& for_router = x;
  };

  // `group` must outlive the layer. With whole experts it has no more ranks than there are experts.
  // `scale` multiplies its output.
  static absl::StatusOr<Moe> Load(Loader& loader, Group& group, const MoeSpec& spec,
                                  ExpertPlacement placement, float scale);

  // Adds the mixture of its input to `hidden`, and counts the picked experts in `use` unless that
  // is null. Every rank holds all tokens before and after.
  absl::Status AddTo(const Pass& pass, Input input, const at::Tensor& hidden, ExpertUse* use) const;

 private:
  // Routed and shared experts sum on each rank, and are reduced once.
  absl::Status AddOnAllTokens(const Pass& pass, Input input, const at::Tensor& hidden,
                              ExpertUse* use) const;
  // Each rank routes a share of the tokens, and the shares are gathered.
  absl::Status AddOnShares(const Pass& pass, Input input, const at::Tensor& hidden,
                           ExpertUse* use) const;
  // Sends this rank's share to its experts, and fills `pairs` with their answers.
  absl::Status Dispatch(const Pass& pass, Input input, Range share, const at::Tensor& pairs,
                        ExpertUse* use) const;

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
  std::optional<Scorer> shared_gate_;
  // The shared expert is either this many more experts of the grouped GEMM, or a layer of its own.
  int64_t shared_slices_ = 0;
  at::Tensor shared_slice_ids_;
  std::optional<Mlp> shared_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_MOE_H_
