#include "backends/weights/tensor_index.h"

#include "absl/algorithm/container.h"
#include "common/json_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::set<std::string>> WeightFiles(const fs::path& folder) {
  constexpr char kSingle[] = "model.safetensors";
  constexpr char kIndex[] = "model.safetensors.index.json";
  std::error_code ignored;
  if (fs::exists(folder / kSingle, ignored)) return std::set<std::string>{kSingle};
  if (!fs::exists(folder / kIndex, ignored)) {
    return absl::NotFoundError(absl::StrCat(
        "the model's folder has neither ", kSingle, " nor ", kIndex,
        "; convert .bin files with transformers' save_pretrained, or pass --random_weights"));
  }
  ASSIGN_OR_RETURN(nlohmann::json index, ReadJsonObject(folder / kIndex, int64_t{64} << 20));
  if (!index["weight_map"].is_object()) return Invalid(kIndex, ": weight_map is missing");
  std::set<std::string> files;
  for (const nlohmann::json& file : index["weight_map"]) {
    if (!file.is_string() || fs::path(file.get<std::string>()).has_parent_path()) {
      return Invalid(kIndex, ": ", Excerpt(file), " is not the name of a file in the folder");
    }
    files.insert(file.get<std::string>());
  }
  return files;
}

}  // namespace

absl::Status TensorIndex::Open(const fs::path& folder, const ModuleNames& names) {
  ASSIGN_OR_RETURN(const std::set<std::string> files, WeightFiles(folder));
  for (const std::string& file : files) {
    ASSIGN_OR_RETURN(const StoredTensors tensors, OpenSafetensors(folder / file));
    for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(Add(tensor, names));
  }
  return absl::OkStatus();
}

absl::Status TensorIndex::Add(const StoredTensor& tensor, const ModuleNames& names) {
  const std::string name = names.Canonical(tensor.name);
  const auto ends = [&](const std::string& ending) { return name.ends_with(ending); };
  if (!names.TowerOf(name).empty() || absl::c_any_of(names.derived_buffers, ends)) {
    return absl::OkStatus();
  }
  const ModuleNames::Experts& experts = names.experts;
  if (ends(absl::StrCat(".", experts.module, ".", experts.gate_up_stack))) {
    return AddExperts(name, tensor, {experts.gate, experts.up});
  }
  if (ends(absl::StrCat(".", experts.module, ".", experts.down_stack))) {
    return AddExperts(name, tensor, {experts.down});
  }
  return Insert(name, tensor);
}

// A stack [experts, projections * outputs, inputs] holds its matrices one after another.
absl::Status TensorIndex::AddExperts(std::string_view name, const StoredTensor& stack,
                                     const std::vector<std::string_view>& projections) {
  const int64_t count = std::ssize(projections);
  if (stack.shape.size() != 3 || stack.shape[1] * stack.shape[2] == 0 ||
      stack.shape[1] % count != 0) {
    return stack.Error(absl::StrCat("shape ", ShapeText(stack.shape), " is no stack of experts"));
  }
  if (at::elementSize(stack.dtype) == 1) {
    return stack.Error("quantized experts must be stored one by one, not stacked");
  }
  StoredTensor matrix = stack;
  matrix.shape = {stack.shape[1] / count, stack.shape[2]};
  const std::string_view experts = name.substr(0, name.rfind('.'));
  for (int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    for (const std::string_view projection : projections) {
      RETURN_IF_ERROR(Insert(ExpertModule(experts, expert, projection) + ".weight", matrix));
      matrix.offset += matrix.shape[0] * matrix.shape[1] * at::elementSize(matrix.dtype);
    }
  }
  return absl::OkStatus();
}

absl::Status TensorIndex::Insert(const std::string& name, const StoredTensor& tensor) {
  if (!tensors_.emplace(name, tensor).second) return tensor.Error("is stored twice");
  unused_.insert(name);
  return absl::OkStatus();
}

const StoredTensor* TensorIndex::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

absl::StatusOr<StoredTensor> TensorIndex::Use(const std::string& name) {
  const StoredTensor* tensor = Find(name);
  if (tensor == nullptr) return Invalid("the checkpoint lacks tensor ", name);
  Skip(name);
  return *tensor;
}

void TensorIndex::Skip(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  unused_.erase(name);
}

void TensorIndex::SkipModule(const std::string& module) {
  const std::scoped_lock lock(mutex_);
  // The slash sorts right after the dot.
  unused_.erase(unused_.lower_bound(module + "."), unused_.lower_bound(module + "/"));
}

absl::Status TensorIndex::CheckAllUsed() const {
  const std::scoped_lock lock(mutex_);
  if (unused_.empty()) return absl::OkStatus();
  return tensors_.at(*unused_.begin()).Error("is no part of the model that config.json describes");
}

}  // namespace loraplex
