#include "backends/layers/adapter_sites.h"

#include "backends/models/module_names.h"
#include "common/status_macros.h"

namespace loraplex {

int AdapterSites::Add(std::vector<MatrixSlice> slices) {
  for (const MatrixSlice& slice : slices) {
    AddElsewhere(slice);
    held_.insert(slice.module);
  }
  sites_.push_back(std::move(slices));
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
                                                     Checkpoint& checkpoint,
                                                     at::ScalarType dtype) const {
  const BaseModule& shape = base_.modules.at(module);
  const MatrixSlice all{base_.tied && module == kHeadModule ? kEmbeddingModule : module,
                        shape.outputs,
                        shape.inputs,
                        {0, shape.outputs},
                        {0, shape.inputs}};
  ASSIGN_OR_RETURN(const Matrix matrix, checkpoint.ReadMatrix(all, dtype));
  return matrix.quantized() ? Dequantize(matrix).to(dtype) : matrix.values.cpu();
}

}  // namespace loraplex
