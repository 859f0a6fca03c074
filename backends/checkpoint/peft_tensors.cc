#include "backends/checkpoint/peft_tensors.h"

#include "absl/strings/strip.h"
#include "backends/checkpoint/module_names.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr char kFile[] = "adapter_model.safetensors";

struct Suffix {
  std::string_view text;
  std::optional<StoredTensor> ModuleTensors::* slot;
};

// The first that fits a key is taken.
constexpr Suffix kSuffixes[] = {
    {".lora_A.weight", &ModuleTensors::a},
    {".lora_B.weight", &ModuleTensors::b},
    {".lora_embedding_A", &ModuleTensors::a},
    {".lora_embedding_B", &ModuleTensors::b},
    {".lora_B.bias", &ModuleTensors::lora_bias},
    {".lora_magnitude_vector", &ModuleTensors::magnitude},
    {".lora_magnitude_vector.weight", &ModuleTensors::magnitude},
    {".token_adapter.trainable_tokens_delta", &ModuleTensors::token_rows},
    {".token_adapter.base_layer.weight", &ModuleTensors::base_weight},
    {".base_layer.weight", &ModuleTensors::base_weight},
    {".original_module.weight", &ModuleTensors::base_weight},
    {".modules_to_save.weight", &ModuleTensors::copied_weight},
    {".weight", &ModuleTensors::weight},
    {".base_layer.bias", &ModuleTensors::bias},
    {".bias", &ModuleTensors::bias},
};

absl::Status Sort(const StoredTensor& tensor, PeftTensors& modules) {
  std::string_view key = tensor.name;
  if (!absl::ConsumePrefix(&key, "base_model.model.")) {
    return tensor.Error("binds to no module: PEFT's keys start with base_model.model.");
  }
  for (const Suffix& suffix : kSuffixes) {
    std::string_view path = key;
    if (!absl::ConsumeSuffix(&path, suffix.text)) continue;
    const bool of_pair = suffix.slot == &ModuleTensors::a || suffix.slot == &ModuleTensors::b;
    if (of_pair && suffix.text.starts_with(".lora_embedding") != (path == kEmbeddingModule)) break;
    std::optional<StoredTensor>& slot = modules[std::string(path)].*suffix.slot;
    if (slot) return tensor.Error("is stored twice");
    slot = tensor;
    return absl::OkStatus();
  }
  return tensor.Error("is of a kind that is not supported");
}

}  // namespace

std::vector<const StoredTensor*> ModuleTensors::all() const {
  std::vector<const StoredTensor*> present;
  for (const auto* slot : {&a, &b, &lora_bias, &magnitude, &bias, &weight, &base_weight,
                           &copied_weight, &token_rows}) {
    if (slot->has_value()) present.push_back(&slot->value());
  }
  return present;
}

absl::StatusOr<PeftTensors> OpenPeftTensors(const std::filesystem::path& folder) {
  const absl::StatusOr<StoredTensors> tensors = OpenSafetensors(folder / kFile);
  if (std::error_code ignored;
      absl::IsNotFound(tensors.status()) && exists(folder / "adapter_model.bin", ignored)) {
    return Invalid(
        "adapter_model.bin is a pickle, which is never loaded; convert it with "
        "safetensors.torch.save_file(torch.load('adapter_model.bin'), '",
        kFile, "')");
  }
  RETURN_IF_ERROR(tensors.status());
  if (tensors->empty()) return Invalid(kFile, ": holds no tensors");
  PeftTensors modules;
  for (const auto& [name, tensor] : *tensors) RETURN_IF_ERROR(Sort(tensor, modules));
  for (const auto& [path, module] : modules) {
    if (module.a && !module.b) return module.a->Error("has no lora_B beside it");
    for (const auto* needs_a : {&module.b, &module.lora_bias, &module.magnitude}) {
      if (*needs_a && !module.a) return (*needs_a)->Error("has no lora_A beside it");
    }
  }
  return modules;
}

absl::Status CheckRank(const StoredTensor& a, int64_t expected_rows, int64_t rank) {
  if (a.shape.size() != 2 || a.shape[0] == expected_rows) return absl::OkStatus();
  return a.Error(absl::StrCat("shape ", ShapeText(a.shape), " does not fit rank ", rank,
                              ", which r and rank_pattern in adapter_config.json give"));
}

void DigestingReader::Mix(std::string_view text) {
  digest_.Add(absl::StrCat(text.size(), ":"));
  digest_.Add(text);
}

absl::StatusOr<at::Tensor> DigestingReader::Read(const StoredTensor& tensor,
                                                 at::IntArrayRef shape) {
  return ReadAs(tensor, shape, dtype_);
}

absl::StatusOr<at::Tensor> DigestingReader::ReadVector(const std::optional<StoredTensor>& tensor,
                                                       int64_t size) {
  if (!tensor) return at::Tensor();
  return ReadAs(*tensor, {size}, at::kFloat);
}

absl::StatusOr<at::Tensor> DigestingReader::ReadAs(const StoredTensor& tensor,
                                                   at::IntArrayRef shape, at::ScalarType dtype) {
  RETURN_IF_ERROR(tensor.ExpectShape(shape));
  ASSIGN_OR_RETURN(const at::Tensor values, tensor.Read());
  Mix(absl::StrCat(tensor.name, ShapeText(shape), at::toString(tensor.dtype)));
  Mix({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  return tensor.ToFinite(values, dtype);
}

}  // namespace loraplex
