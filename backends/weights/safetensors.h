#ifndef LORAPLEX_BACKENDS_WEIGHTS_SAFETENSORS_H_
#define LORAPLEX_BACKENDS_WEIGHTS_SAFETENSORS_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "backends/models/slices.h"
#include "common/read_only_file.h"

namespace loraplex {

// A StoredTensor says where a row-major tensor lies in a file, which it keeps open. Reads give
// copies on the CPU.
struct StoredTensor {
  std::shared_ptr<const ReadOnlyFile> file;
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
  int64_t offset = 0;

  absl::StatusOr<at::Tensor> Read() const;
  // Reads only that block of a matrix.
  absl::StatusOr<at::Tensor> Read(Range rows, Range columns) const;

  // Returns an INVALID_ARGUMENT that names the file and the tensor.
  absl::Status Error(std::string_view problem) const;
  absl::Status ExpectShape(at::IntArrayRef expected) const;
  absl::Status ExpectType(at::ScalarType expected) const;
  // Converts what was read from this tensor. It is an error unless the result is floating-point and
  // finite throughout.
  absl::StatusOr<at::Tensor> ToFinite(const at::Tensor& values, at::ScalarType to) const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Reads a safetensors header and checks it against the file's size. Reads no tensor.
absl::StatusOr<StoredTensors> OpenSafetensors(const std::filesystem::path& path);

// Returns a shape as text, such as "[2, 3]".
std::string ShapeText(at::IntArrayRef shape);

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_SAFETENSORS_H_
