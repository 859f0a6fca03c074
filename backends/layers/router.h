#ifndef LORAPLEX_BACKENDS_LAYERS_ROUTER_H_
#define LORAPLEX_BACKENDS_LAYERS_ROUTER_H_

#include <string>

#include "backends/layers/projection.h"

namespace loraplex {

// A Scorer is a small projection that is whole on every rank, and that an adapter may replace.
class Scorer {
 public:
  static absl::StatusOr<Scorer> Load(Loader& loader, const LinearSpec& spec);

  void Forward(const Pass& pass, const at::Tensor& x, Activation activation,
               const at::Tensor& out) const;

 private:
  std::string module_;
  Projection projection_;
  at::Tensor bias_;
};

// A Router picks and weighs the experts of each token. An adapter may bring its own vectors.
class Router {
 public:
  static absl::StatusOr<Router> Load(Loader& loader, const MoeSpec& spec);

  // Fills `experts` and `weights` as Kernels::Route does.
  void Forward(const Pass& pass, const at::Tensor& x, const at::Tensor& experts,
               const at::Tensor& weights) const;

 private:
  int64_t experts_ = 0;
  RouteRule rule_;
  Scorer logits_;
  RouteVectors vectors_;
  // These are empty for a vector that the router lacks.
  std::string choice_bias_name_;
  std::string scales_name_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ROUTER_H_
