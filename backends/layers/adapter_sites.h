#ifndef LORAPLEX_BACKENDS_LAYERS_ADAPTER_SITES_H_
#define LORAPLEX_BACKENDS_LAYERS_ADAPTER_SITES_H_

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/peft/module_changes.h"
#include "backends/weights/checkpoint.h"

namespace loraplex {

// What adapters can change in one rank's model. Layers add their weights as they load, so an
// adapter is sharded exactly as the base is. The const methods are thread-safe.
class AdapterSites {
 public:
  // `slices` are a weight's matrices, in order. Returns the site's number.
  int Add(std::vector<MatrixSlice> slices);
  // For a module of which this rank holds nothing.
  void AddElsewhere(const MatrixSlice& slice);
  // Both are whole.
  void AddBias(const std::string& module, const at::Tensor& bias);
  void AddNorm(const std::string& module, const at::Tensor& weight);
  // Says that the module's layer applies row patches.
  void AllowPatches(const std::string& module) { base_.modules[module].patchable = true; }
  void TieHead() { base_.tied = true; }

  const std::vector<std::vector<MatrixSlice>>& sites() const { return sites_; }
  const BaseModules& modules() const { return base_; }
  bool Holds(const std::string& module) const { return held_.contains(module); }

  // A module's whole weight, dequantized. It comes from the checkpoint, since a rank holds only a
  // slice and loading an adapter may not use the step's group.
  absl::StatusOr<at::Tensor> WholeWeight(const std::string& module, Checkpoint& checkpoint,
                                         at::ScalarType dtype) const;

 private:
  std::vector<std::vector<MatrixSlice>> sites_;
  std::set<std::string> held_;
  BaseModules base_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ADAPTER_SITES_H_
