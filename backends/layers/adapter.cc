#include "backends/layers/adapter.h"

#include <algorithm>
#include <utility>

#include "backends/checkpoint/module_names.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// A whole tensor stays the same object, so that modules which share it still do.
at::Tensor Cut(const at::Tensor& tensor, int64_t dimension, Range range) {
  if (range.size() == tensor.size(dimension)) return tensor;
  return tensor.slice(dimension, range.begin, range.end);
}

LoraMatrices Share(const ModuleChange& change, const MatrixSlice& slice) {
  if (slice.module == kEmbeddingModule) {
    return {Cut(change.a, 1, slice.rows).t(), change.b, change.scale};
  }
  return {Cut(change.a, 1, slice.columns), Cut(change.b, 0, slice.rows), change.scale};
}

}  // namespace

int64_t Adapter::bytes() const {
  return static_cast<int64_t>(storage_.nbytes() + records_.size() * sizeof(LoraRecord));
}

int32_t Adapter::max_rank() const {
  int32_t rank = 0;
  for (const LoraRecord& record : records_) rank = std::max(rank, record.rank);
  return rank;
}

int AdapterSites::Add(std::vector<MatrixSlice> slices, std::shared_ptr<const Weight> weight) {
  for (const MatrixSlice& slice : slices) AddElsewhere(slice);
  sites_.push_back({std::move(slices), std::move(weight)});
  return static_cast<int>(sites_.size()) - 1;
}

void AdapterSites::AddElsewhere(const MatrixSlice& slice) {
  shapes_[slice.module] = {slice.outputs, slice.inputs};
}

absl::StatusOr<Adapter> AdapterSites::Bind(const ModuleChanges& changes,
                                           const Kernels& kernels) const {
  Adapter adapter;
  std::vector<LoraMatrices> shares;
  std::vector<size_t> record_of_share;
  for (const Site& site : sites_) {
    const size_t first = adapter.records_.size();
    for (size_t matrix = 0; matrix < site.slices.size(); ++matrix) {
      const MatrixSlice& slice = site.slices[matrix];
      const auto found = changes.find(slice.module);
      if (found == changes.end()) continue;
      const ModuleChange& change = found->second;
      if (change.weight.defined() &&
          !Cut(Cut(change.weight, 0, slice.rows), 1, slice.columns)
               .equal(site.weight->Unpack(static_cast<int64_t>(matrix)))) {
        return Invalid("the saved weight of ", slice.module,
                       " (base_layer.weight) differs from the "
                       "base model's, and replacing it is not supported");
      }
      if (!change.a.defined()) continue;
      shares.push_back(Share(change, slice));
      record_of_share.push_back(first + matrix);
      adapter.records_.resize(first + site.slices.size());
    }
    const bool changed = adapter.records_.size() > first;
    adapter.first_record_.push_back(changed ? static_cast<int32_t>(first) : -1);
  }

  PackedLora packed = kernels.PackLora(shares);
  adapter.storage_ = std::move(packed.storage);
  for (size_t i = 0; i < shares.size(); ++i)
    adapter.records_[record_of_share[i]] = packed.records[i];
  return adapter;
}

}  // namespace loraplex
