#ifndef LORAPLEX_BACKENDS_ADAPTERS_ADAPTER_SITES_H_
#define LORAPLEX_BACKENDS_ADAPTERS_ADAPTER_SITES_H_

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "backends/models/slices.h"

namespace loraplex {

// A site is one packed weight of a rank's model, at which adapters can act. AdapterSites lists
// them. Layers add their weights as they load, so an adapter is sharded exactly as the base is. The
// const methods are thread-safe.
class AdapterSites {
 public:
  // `slices` are the weight's matrices, in order. Returns the site's number.
  int Add(std::vector<MatrixSlice> slices) {
    for (const MatrixSlice& slice : slices) held_.insert(slice.module);
    sites_.push_back(std::move(slices));
    return static_cast<int>(sites_.size()) - 1;
  }

  const std::vector<std::vector<MatrixSlice>>& sites() const { return sites_; }
  // Returns whether this rank holds any of the module's weight.
  bool Holds(const std::string& module) const { return held_.contains(module); }

 private:
  std::vector<std::vector<MatrixSlice>> sites_;
  std::set<std::string> held_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_ADAPTERS_ADAPTER_SITES_H_
