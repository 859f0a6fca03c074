#ifndef LORAPLEX_BACKENDS_WEIGHTS_CHECKPOINT_H_
#define LORAPLEX_BACKENDS_WEIGHTS_CHECKPOINT_H_

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "backends/kernels/matrix.h"
#include "backends/models/slices.h"

namespace loraplex {

// A base model's weights under their canonical names, with a matrix for each expert however they
// are stored. Reads fetch only the slice asked for, and check its shape and that it is finite.
// Thread-safe.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  // Whether any module is.
  virtual bool IsQuantized() const { return false; }
  // The dtype of the module's stored weight, if it has one.
  virtual std::optional<at::ScalarType> StoredType(const std::string& module) const = 0;
  // Whether two modules are stored in the same way, so that their matrices are Alike.
  virtual bool StoredAlike(const std::string& a, const std::string& b) const {
    return StoredType(a) == StoredType(b);
  }

  // `dtype` is for a weight that is not quantized.
  virtual absl::StatusOr<Matrix> ReadMatrix(const MatrixSlice& slice, at::ScalarType dtype) = 0;
  // As float32.
  virtual absl::StatusOr<at::Tensor> ReadVector(const std::string& name, int64_t size) = 0;

  // Accounts for a module that another rank reads.
  virtual void Skip(const std::string& module) = 0;
  // Fails if a tensor was neither read nor skipped, since the model then differs from its config.
  virtual absl::Status CheckAllUsed() const = 0;
};

// Opens model.safetensors, or the shards that model.safetensors.index.json lists, quantized
// as config.json says.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenCheckpoint(const std::filesystem::path& folder);

// Draws each weight from its name and place, so that all ranks and runs see the same model.
// Given a device, it draws the same matrices there.
std::unique_ptr<Checkpoint> RandomCheckpoint(std::optional<at::Device> device = std::nullopt);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_CHECKPOINT_H_
