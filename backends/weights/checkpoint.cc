#include "backends/weights/checkpoint.h"

#include <utility>

#include "backends/quantization/quantized_matrix.h"
#include "backends/weights/tensor_index.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

class FileCheckpoint final : public Checkpoint {
 public:
  absl::Status Open(const std::filesystem::path& folder, const ModuleNames& names) {
    ASSIGN_OR_RETURN(const QuantizationConfig config, QuantizationConfig::Read(folder, names));
    RETURN_IF_ERROR(tensors_.Open(folder, names));
    ASSIGN_OR_RETURN(quantized_, FindQuantizedModules(tensors_, config, names));
    return absl::OkStatus();
  }

  bool IsQuantized() const override { return !quantized_.empty(); }

  std::optional<at::ScalarType> StoredType(const std::string& module) const override {
    const StoredTensor* tensor = tensors_.Find(module + ".weight");
    return tensor == nullptr ? std::nullopt : std::optional(tensor->dtype);
  }

  bool StoredAlike(const std::string& a, const std::string& b) const override {
    const Scheme* first = SchemeOf(a);
    const Scheme* second = SchemeOf(b);
    if (first == nullptr || second == nullptr)
      return first == second && Checkpoint::StoredAlike(a, b);
    return first->values == second->values &&
           (first->input == Scheme::Input::kPlain) == (second->input == Scheme::Input::kPlain);
  }

  absl::StatusOr<Matrix> ReadMatrix(const MatrixSlice& slice, at::ScalarType dtype) override {
    if (const Scheme* scheme = SchemeOf(slice.module)) {
      return ReadQuantizedMatrix(tensors_, *scheme, slice);
    }
    ASSIGN_OR_RETURN(const StoredTensor tensor, tensors_.Use(slice.module + ".weight"));
    RETURN_IF_ERROR(tensor.ExpectShape({slice.outputs, slice.inputs}));
    ASSIGN_OR_RETURN(const at::Tensor values, tensor.Read(slice.rows, slice.columns));
    Matrix matrix;
    ASSIGN_OR_RETURN(matrix.values, tensor.ToFinite(values, dtype));
    return matrix;
  }

  absl::StatusOr<at::Tensor> ReadBias(const std::string& module, int64_t size) override {
    return ReadVector(module + ".bias", size);
  }

  absl::StatusOr<at::Tensor> ReadNorm(const std::string& module, int64_t size,
                                      float weight_offset) override {
    ASSIGN_OR_RETURN(const at::Tensor weight, ReadVector(module + ".weight", size));
    return weight.add(weight_offset);
  }

  void Skip(const std::string& module) override { tensors_.SkipModule(module); }
  absl::Status CheckAllUsed() const override { return tensors_.CheckAllUsed(); }

 private:
  absl::StatusOr<at::Tensor> ReadVector(const std::string& name, int64_t size) {
    ASSIGN_OR_RETURN(const StoredTensor tensor, tensors_.Use(name));
    RETURN_IF_ERROR(tensor.ExpectShape({size}));
    ASSIGN_OR_RETURN(const at::Tensor values, tensor.Read());
    return tensor.ToFinite(values, at::kFloat);
  }

  // Null if the module is not quantized.
  const Scheme* SchemeOf(const std::string& module) const {
    const auto found = quantized_.find(module);
    return found == quantized_.end() ? nullptr : &found->second;
  }

  TensorIndex tensors_;
  QuantizedModules quantized_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& folder,
                                                           const ModuleNames& names) {
  auto checkpoint = std::make_unique<FileCheckpoint>();
  RETURN_IF_ERROR(checkpoint->Open(folder, names));
  return checkpoint;
}

}  // namespace loraplex
