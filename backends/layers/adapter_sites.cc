#include "backends/layers/adapter_sites.h"

#include "backends/checkpoint/module_names.h"
#include "backends/layers/pass.h"
#include "common/status_macros.h"

namespace loraplex {

int AdapterSites::Add(std::vector<MatrixSlice> slices, std::shared_ptr<const Weight> weight) {
  for (int64_t matrix = 0; matrix < std::ssize(slices); ++matrix) {
    AddElsewhere(slices[matrix]);
    places_[slices[matrix].module] = {sites_.size(), matrix};
  }
  sites_.push_back({std::move(slices), std::move(weight)});
  return static_cast<int>(sites_.size()) - 1;
}

void AdapterSites::AddElsewhere(const MatrixSlice& slice) {
  BaseModule& module = base_.modules[slice.module];
  module.outputs = slice.outputs;
  module.inputs = slice.inputs;
}

void AdapterSites::AddBias(const std::string& module, const at::Tensor& bias) {
  base_.modules[module].vector = bias;
}

void AdapterSites::AddNorm(const std::string& module, const at::Tensor& weight) {
  base_.modules[module] = {.outputs = weight.numel(), .vector = weight};
}

absl::StatusOr<at::Tensor> AdapterSites::WholeWeight(const std::string& module,
                                                     Checkpoint& checkpoint) const {
  const auto [site, matrix] =
      places_.at(base_.tied && module == kHeadModule ? kEmbeddingModule : module);
  const MatrixSlice& own = sites_[site].slices[matrix];
  at::Tensor held = sites_[site].weight->Unpack(matrix);
  if (own.rows.size() == own.outputs && own.columns.size() == own.inputs) return held;

  const MatrixSlice all{own.module, own.outputs, own.inputs, {0, own.outputs}, {0, own.inputs}};
  ASSIGN_OR_RETURN(at::Tensor whole, checkpoint.ReadMatrix(all, held.scalar_type()));
  if (Columns(Rows(whole, own.rows), own.columns).equal(held)) return whole;
  return absl::FailedPreconditionError(absl::StrCat("the base model's file has changed at ",
                                                    own.module, " since the server started"));
}

}  // namespace loraplex
