#ifndef LORAPLEX_BACKENDS_LAYERS_MOE_H_
#define LORAPLEX_BACKENDS_LAYERS_MOE_H_

#include <optional>
#include <string>

#include "backends/layers/experts.h"
#include "backends/layers/mlp.h"

namespace loraplex {

// A mixture of experts with an optional shared expert. The router is whole on every rank.
class Moe {
 public:
  // `group` must outlive the layer. With whole experts it has no more ranks than there are experts.
  static absl::StatusOr<Moe> Load(Loader& loader, Group& group, const std::string& module,
                                  const StreamSpec& stream, const MoeSpec& spec,
                                  ExpertPlacement placement);

  // hidden += moe(x). Every rank holds all tokens before and after.
  absl::Status AddTo(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden) const;

 private:
  // A projection that is whole on every rank, and that an adapter may replace.
  struct Router {
    std::string module;
    Projection projection;

    static absl::StatusOr<Router> Load(Loader& loader, const std::string& module, int64_t outputs,
                                       int64_t inputs);
    void Score(const Pass& pass, const at::Tensor& x, const Epilogue& epilogue,
               const at::Tensor& out) const;
  };

  // Routed and shared experts sum on each rank, and are reduced once.
  absl::Status AddOnAllTokens(const Pass& pass, const at::Tensor& x,
                              const at::Tensor& hidden) const;
  // Each rank routes a share of the tokens, and the shares are gathered.
  absl::Status AddOnShares(const Pass& pass, const at::Tensor& x, const at::Tensor& hidden) const;
  // Sends this rank's share to its experts, and fills `pairs` with their answers.
  absl::Status Dispatch(const Pass& pass, const at::Tensor& x, Range share,
                        const at::Tensor& pairs) const;

  void Route(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
             const at::Tensor& weights) const;
  // The shared expert's weight for each token, taken from scratch memory.
  at::Tensor SharedGate(const Pass& pass, const at::Tensor& x) const;

  Group* group_ = nullptr;
  MoeSpec spec_;
  ExpertPlacement placement_ = ExpertPlacement::kSliced;
  Router router_;
  Experts experts_;
  Router shared_gate_;
  // The shared expert rides in the grouped GEMM as this many more experts, or else is a layer.
  int64_t riders_ = 0;
  at::Tensor rider_ids_;
  std::optional<Mlp> shared_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_MOE_H_
