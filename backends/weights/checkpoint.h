#ifndef LORAPLEX_BACKENDS_WEIGHTS_CHECKPOINT_H_
#define LORAPLEX_BACKENDS_WEIGHTS_CHECKPOINT_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "backends/kernels/matrix.h"
#include "backends/models/module_names.h"
#include "backends/models/slices.h"

namespace loraplex {

// A Checkpoint gives a base model's weights under their canonical names, with a matrix for each
// expert however they are stored. A read fetches only the slice that it asks for, and checks its
// shape and that it is finite. It is thread-safe.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  // Returns whether any module is quantized.
  virtual bool IsQuantized() const { return false; }
  // Returns the dtype of the module's stored weight, if it has one.
  virtual std::optional<at::ScalarType> StoredType(const std::string& module) const = 0;
  // Returns whether two modules are stored in the same way, so that their matrices are Alike.
  virtual bool StoredAlike(const std::string& a, const std::string& b) const {
    return StoredType(a) == StoredType(b);
  }

  // Returns all the slice's rows and columns, whatever its pattern, and not transposed. A matrix
  // that is not quantized comes in `dtype`.
  virtual absl::StatusOr<Matrix> ReadMatrix(const MatrixSlice& slice, at::ScalarType dtype) = 0;
  // These three are whole, as float32. A norm's weight has its `weight_offset` added.
  virtual absl::StatusOr<at::Tensor> ReadBias(const std::string& module, int64_t size) = 0;
  virtual absl::StatusOr<at::Tensor> ReadNorm(const std::string& module, int64_t size,
                                              float weight_offset) = 0;
  virtual absl::StatusOr<at::Tensor> ReadParameter(const std::string& name,
                                                   const std::vector<int64_t>& shape) = 0;

  // Accounts for a module that this rank does not need.
  virtual void Skip(const std::string& module) = 0;
  // Fails if a tensor was neither read nor skipped, since the model then differs from its config.
  virtual absl::Status CheckAllUsed() const = 0;
};

// Opens model.safetensors, or the shards that model.safetensors.index.json lists. They are
// quantized as config.json says.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& folder,
                                                           const ModuleNames& names);

// Returns a checkpoint that draws each weight from its name and place, so that all ranks and runs
// see the same model. Given a device, it draws the same matrices there.
std::unique_ptr<Checkpoint> RandomCheckpoint(std::optional<at::Device> device = std::nullopt);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_CHECKPOINT_H_
