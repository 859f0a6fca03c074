#include "backends/weights/tensor_index.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "c10/util/accumulate.h"
#include "common/json_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;

// Each is what may follow a stack's name, and what an expert's share of that tensor is called.
constexpr std::pair<std::string_view, std::string_view> kStackEndings[] = {
    {"", "weight"},
    {"_bias", "bias"},
    {"_scale_inv", "weight_scale_inv"},
    {"_activation_scale", "activation_scale"},
    {"_blocks", "weight_blocks"},
    {"_scales", "weight_scales"},
};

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
  const std::string_view experts = std::string_view(name).substr(0, name.rfind('.'));
  if (LastComponent(experts) != names.experts.module) return Insert(name, tensor);
  for (const bool gate_up : {true, false}) {
    const std::string& stack = gate_up ? names.experts.gate_up_stack : names.experts.down_stack;
    for (const auto& [ending, leaf] : kStackEndings) {
      if (LastComponent(name) != absl::StrCat(stack, ending)) continue;
      return AddStack(tensor, experts, gate_up, leaf, names.experts);
    }
  }
  return Insert(name, tensor);
}

absl::Status TensorIndex::AddStack(const StoredTensor& stack, std::string_view experts,
                                   bool gate_up, std::string_view leaf,
                                   const ModuleNames::Experts& names) {
  const bool weight = leaf == "weight";
  if (stack.shape.empty() || c10::multiply_integers(stack.shape) == 0 ||
      (weight && stack.shape.size() != 3)) {
    return stack.Error(absl::StrCat("shape ", ShapeText(stack.shape), " is no stack of experts"));
  }
  const bool transposed = weight && names.transposed_stacks;
  if (transposed && at::elementSize(stack.dtype) == 1) {
    return stack.Error("a stack of this family's experts must hold MXFP4 blocks, F32, F16 or BF16");
  }
  const bool halves = gate_up && names.gate != names.up;
  const std::string& projection = halves ? names.gate_up_stack : gate_up ? names.gate : names.down;
  StoredTensor share = stack;
  share.shape.erase(share.shape.begin());
  for (int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    const std::string module = ExpertModule(experts, expert, projection);
    RETURN_IF_ERROR(Insert(absl::StrCat(module, ".", leaf), share));
    share.offset += c10::multiply_integers(share.shape) * at::elementSize(share.dtype);
    if (halves && (weight || leaf == "weight_blocks")) {
      places_[ExpertModule(experts, expert, names.gate)] = {module, 2, 0, transposed};
      places_[ExpertModule(experts, expert, names.up)] = {module, 2, 1, transposed};
    } else if (transposed) {
      places_[module] = {.module = module, .transposed = true};
    }
  }
  return absl::OkStatus();
}

absl::Status TensorIndex::Insert(const std::string& name, const StoredTensor& tensor) {
  if (!tensors_.emplace(name, tensor).second) return tensor.Error("is stored twice");
  unused_.insert(name);
  return absl::OkStatus();
}

TensorIndex::Place TensorIndex::PlaceOf(const std::string& module) const {
  const auto found = places_.find(module);
  return found == places_.end() ? Place{module} : found->second;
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
