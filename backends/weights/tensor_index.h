#ifndef LORAPLEX_BACKENDS_WEIGHTS_TENSOR_INDEX_H_
#define LORAPLEX_BACKENDS_WEIGHTS_TENSOR_INDEX_H_

#include <filesystem>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/models/module_names.h"
#include "backends/weights/safetensors.h"

namespace loraplex {

// A TensorIndex holds the tensors of a model's files under their canonical names, with a matrix for
// each expert, and records which have been used. It leaves out the towers that are not served. It
// is thread-safe once it is open.
class TensorIndex {
 public:
  // Adds model.safetensors, or the shards that model.safetensors.index.json lists.
  absl::Status Open(const std::filesystem::path& folder, const ModuleNames& names);

  const StoredTensors& all() const { return tensors_; }
  // Returns null if there is no such tensor.
  const StoredTensor* Find(const std::string& name) const;
  // Counts the tensor as used. It is an error if there is none.
  absl::StatusOr<StoredTensor> Use(const std::string& name);

  void Skip(const std::string& name);
  void SkipModule(const std::string& module);
  absl::Status CheckAllUsed() const;

 private:
  absl::Status Add(const StoredTensor& tensor, const ModuleNames& names);
  absl::Status AddExperts(std::string_view name, const StoredTensor& stack,
                          const std::vector<std::string_view>& projections);
  absl::Status Insert(const std::string& name, const StoredTensor& tensor);

  StoredTensors tensors_;
  mutable std::mutex mutex_;
  std::set<std::string> unused_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_TENSOR_INDEX_H_
