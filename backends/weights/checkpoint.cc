#include "backends/weights/checkpoint.h"

#include <utility>

#include "backends/quantization/packed_tensor.h"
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
    const StoredTensor* tensor = tensors_.Find(Stored(module) + ".weight");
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
    const TensorIndex::Place place = tensors_.PlaceOf(slice.module);
    const int64_t first = place.part * slice.outputs;
    const MatrixSlice stored{place.module,
                             place.parts * slice.outputs,
                             slice.inputs,
                             {first + slice.rows.begin, first + slice.rows.end},
                             slice.columns};
    if (const Scheme* scheme = SchemeOf(slice.module)) {
      return ReadQuantizedMatrix(tensors_, *scheme, stored);
    }
    ASSIGN_OR_RETURN(const StoredTensor tensor, tensors_.Use(stored.module + ".weight"));
    ASSIGN_OR_RETURN(const at::Tensor values,
                     ReadBlock(tensor, {.transposed = place.transposed}, stored.outputs,
                               stored.inputs, stored.rows, stored.columns));
    Matrix matrix;
    ASSIGN_OR_RETURN(matrix.values, tensor.ToFinite(values, dtype));
    return matrix;
  }

  absl::StatusOr<at::Tensor> ReadBias(const std::string& module, int64_t size) override {
    return ReadParameter(module + ".bias", {size});
  }

  absl::StatusOr<at::Tensor> ReadNorm(const std::string& module, int64_t size,
                                      float weight_offset) override {
    ASSIGN_OR_RETURN(const at::Tensor weight, ReadParameter(module + ".weight", {size}));
    return weight.add(weight_offset);
  }

  absl::StatusOr<at::Tensor> ReadParameter(const std::string& name,
                                           const std::vector<int64_t>& shape) override {
    ASSIGN_OR_RETURN(const StoredTensor tensor, tensors_.Use(name));
    RETURN_IF_ERROR(tensor.ExpectShape(shape));
    ASSIGN_OR_RETURN(const at::Tensor values, tensor.Read());
    return tensor.ToFinite(values, at::kFloat);
  }

  void Skip(const std::string& module) override { tensors_.SkipModule(Stored(module)); }
  absl::Status CheckAllUsed() const override { return tensors_.CheckAllUsed(); }

 private:
  std::string Stored(const std::string& module) const { return tensors_.PlaceOf(module).module; }

  // Null if the module is not quantized.
  const Scheme* SchemeOf(const std::string& module) const {
    const auto found = quantized_.find(Stored(module));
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
