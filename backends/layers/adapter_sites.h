#ifndef LORAPLEX_BACKENDS_LAYERS_ADAPTER_SITES_H_
#define LORAPLEX_BACKENDS_LAYERS_ADAPTER_SITES_H_

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/checkpoint/checkpoint.h"
#include "backends/checkpoint/module_changes.h"
#include "backends/kernels/kernels.h"

namespace loraplex {

// What adapters can change in one rank's model. Layers add their weights as they load, so an
// adapter is sharded exactly as the base is. The const methods are thread-safe.
class AdapterSites {
 public:
  struct Site {
    // The weight's matrices, in order.
    std::vector<MatrixSlice> slices;
    std::shared_ptr<const Weight> weight;
  };

  // Returns the site's number.
  int Add(std::vector<MatrixSlice> slices, std::shared_ptr<const Weight> weight);
  // For a module of which this rank holds nothing.
  void AddElsewhere(const MatrixSlice& slice);
  // Both are whole.
  void AddBias(const std::string& module, const at::Tensor& bias);
  void AddNorm(const std::string& module, const at::Tensor& weight);
  // Says that the module's layer applies row patches.
  void AllowPatches(const std::string& module) { base_.modules[module].patchable = true; }
  void TieHead() { base_.tied = true; }

  const std::vector<Site>& sites() const { return sites_; }
  const BaseModules& modules() const { return base_; }
  bool Holds(const std::string& module) const { return places_.contains(module); }

  // The whole weight of a module that this rank holds a slice of. The other ranks' slices come from
  // the checkpoint, since loading an adapter may not use the step's group.
  absl::StatusOr<at::Tensor> WholeWeight(const std::string& module, Checkpoint& checkpoint) const;

 private:
  std::vector<Site> sites_;
  // A site and a matrix in it, for each module.
  std::map<std::string, std::pair<size_t, int64_t>> places_;
  BaseModules base_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ADAPTER_SITES_H_
