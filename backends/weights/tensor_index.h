#ifndef LORAPLEX_BACKENDS_WEIGHTS_TENSOR_INDEX_H_
#define LORAPLEX_BACKENDS_WEIGHTS_TENSOR_INDEX_H_

#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "backends/models/module_names.h"
#include "backends/weights/safetensors.h"

namespace loraplex {

// A TensorIndex holds the tensors of a model's files under their canonical names, with a stack of
// experts divided into each one's share, and records which have been used. It leaves out the towers
// that are not served. It is thread-safe once it is open.
class TensorIndex {
 public:
  // A Place says where a module's tensors are. An expert's gate and up projection that come from a
  // stack stay one stored module, since a block of scales may cover rows of both.
  struct Place {
    std::string module;
    // The stored module's rows are this many equal parts, and the module is one of them.
    int64_t parts = 1;
    int64_t part = 0;
    // Whether the weight is stored as [inputs, outputs].
    bool transposed = false;
  };

  // Adds model.safetensors, or the shards that model.safetensors.index.json lists.
  absl::Status Open(const std::filesystem::path& folder, const ModuleNames& names);

  const StoredTensors& all() const { return tensors_; }
  Place PlaceOf(const std::string& module) const;
  // Returns null if there is no such tensor.
  const StoredTensor* Find(const std::string& name) const;
  // Counts the tensor as used. It is an error if there is none.
  absl::StatusOr<StoredTensor> Use(const std::string& name);

  void Skip(const std::string& name);
  void SkipModule(const std::string& module);
  absl::Status CheckAllUsed() const;

 private:
  absl::Status Add(const StoredTensor& tensor, const ModuleNames& names);
  // `experts` is the module that holds all, and `leaf` names each share within its own module.
  absl::Status AddStack(const StoredTensor& stack, std::string_view experts, bool gate_up,
                        std::string_view leaf, const ModuleNames::Experts& names);
  absl::Status Insert(const std::string& name, const StoredTensor& tensor);

  StoredTensors tensors_;
  // This has only the modules that come from a stack.
  std::map<std::string, Place> places_;
  mutable std::mutex mutex_;
  std::set<std::string> unused_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_WEIGHTS_TENSOR_INDEX_H_
