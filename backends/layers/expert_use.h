#ifndef LORAPLEX_BACKENDS_LAYERS_EXPERT_USE_H_
#define LORAPLEX_BACKENDS_LAYERS_EXPERT_USE_H_

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"

namespace loraplex {

// ExpertUse counts the distinct experts that the layers of a step run, without waiting for the
// device.
class ExpertUse {
 public:
  // `picks` are one layer's, each below `experts`.
  void Add(const at::Tensor& picks, int64_t experts);
  // Returns the mean over the layers: a float32 scalar on the device, or undefined if there were
  // none.
  at::Tensor Mean() const;

 private:
  // Experts are numbered through all layers.
  std::vector<at::Tensor> picks_;
  int64_t experts_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_EXPERT_USE_H_
