#ifndef LORAPLEX_BACKENDS_LAYERS_ADAPTER_H_
#define LORAPLEX_BACKENDS_LAYERS_ADAPTER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/checkpoint/peft_adapter.h"
#include "backends/checkpoint/slices.h"
#include "backends/kernels/kernels.h"

namespace loraplex {

// One rank's share of an adapter, packed for its kernels. Immutable.
class Adapter {
 public:
  // A record for each matrix of the site's weight, or null if the adapter changes none of them.
  const LoraRecord* records(int site) const {
    return first_record_[site] < 0 ? nullptr : &records_[first_record_[site]];
  }
  int64_t bytes() const;
  int32_t max_rank() const;

 private:
  friend class AdapterSites;

  at::Tensor storage_;
  std::vector<LoraRecord> records_;
  std::vector<int32_t> first_record_;
};

// The weights of one rank's model that adapters can change. Layers add theirs as they load, so an
// adapter is sharded exactly as the base is. The const methods are thread-safe.
class AdapterSites {
 public:
  // `slices` are the weight's matrices, in order. Returns the site's number.
  int Add(std::vector<MatrixSlice> slices, std::shared_ptr<const Weight> weight);
  // For a module of which this rank holds nothing.
  void AddElsewhere(const MatrixSlice& slice);

  const ModuleShapes& shapes() const { return shapes_; }

  // Cuts out this rank's share: the columns of A and the rows of B that its slices cover.
  absl::StatusOr<Adapter> Bind(const ModuleChanges& changes, const Kernels& kernels) const;

 private:
  struct Site {
    std::vector<MatrixSlice> slices;
    std::shared_ptr<const Weight> weight;
  };

  std::vector<Site> sites_;
  ModuleShapes shapes_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_LAYERS_ADAPTER_H_
