#include "backends/peft/peft_tensors.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/printable.h"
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

// torch.compile, FSDP and activation checkpointing each put a module inside one of these.
constexpr std::string_view kWrappers[] = {"_orig_mod", "_fsdp_wrapped_module",
                                          "_checkpoint_wrapped_module"};

// In a live model's state dict, each of these is followed by the name of the adapter.
constexpr std::string_view kHolders[] = {"lora_A",
                                         "lora_B",
                                         "lora_embedding_A",
                                         "lora_embedding_B",
                                         "modules_to_save",
                                         "lora_magnitude_vector",
                                         "trainable_tokens_delta"};

// Spells a key as save_pretrained does, without its "base_model.model.". `adapter` is the name that
// earlier keys have carried, if any.
absl::StatusOr<std::string> PlainKey(const StoredTensor& tensor, std::string& adapter) {
  std::vector<std::string_view> kept;
  for (const std::string_view part : absl::StrSplit(tensor.name, '.')) {
    if (absl::c_linear_search(kWrappers, part)) continue;
    // DistributedDataParallel's.
    if (kept.empty() && part == "module") continue;
    if (kept.empty() || !absl::c_linear_search(kHolders, kept.back()) || part == "weight" ||
        part == "bias") {
      kept.push_back(part);
    } else if (adapter.empty() || adapter == part) {
      adapter = part;
    } else {
      return tensor.Error(absl::StrCat("belongs to another adapter than ", InQuotes(adapter),
                                       "; save each with save_pretrained"));
    }
  }
  return std::string(absl::StripPrefix(absl::StrJoin(kept, "."), "base_model.model."));
}

// PEFT's wrappers have these names for the module inside them.
constexpr std::string_view kInnerNames[] = {".base_layer", ".original_module", ".modules_to_save"};

// Respells the key of a bare tensor as that of a module's weight. Any other stays as it is.
std::string AsWeightOfModule(const std::string& key, const BaseModules& base) {
  std::string_view holder = std::string_view(key).substr(0, key.rfind('.'));
  std::string_view inner;
  for (const std::string_view name : kInnerNames) {
    if (absl::ConsumeSuffix(&holder, name)) inner = name;
  }
  const std::string path = absl::StrCat(holder, ".", LastComponent(key));
  const std::string canonical = base.names.Canonical(path);
  // Some families rename a bare tensor to a norm's weight.
  std::string name = canonical;
  if (LastComponent(key) != "weight") name = absl::StripSuffix(canonical, ".weight");
  const auto found = base.modules.find(name);
  if (found == base.modules.end() || found->second.inputs > 0) return key;
  return absl::StrCat(base.names.Rewrap(name, base.names.WrappingOf(path)), inner, ".weight");
}

// Returns the name of a stack of experts' biases, or an empty one for any other key.
std::string AsExpertBiases(const std::string& key, const ModuleNames::Experts& names) {
  std::string_view experts = std::string_view(key).substr(0, key.rfind('.'));
  while (absl::ConsumeSuffix(&experts, ".base_layer")) continue;
  std::string_view stack = LastComponent(key);
  if (LastComponent(experts) != names.module || !absl::ConsumeSuffix(&stack, "_bias") ||
      (stack != names.gate_up_stack && stack != names.down_stack)) {
    return {};
  }
  return absl::StrCat(experts, ".", LastComponent(key));
}

// An embedding's pair has other names than a linear layer's. Tinker's export gives the pair of a
// tied head the embedding's path.
bool TakesPair(std::string_view path, bool of_embedding, const BaseModules& base) {
  const std::string name = base.names.Canonical(path);
  const auto found = base.modules.find(name);
  const bool embedding =
      found != base.modules.end() && found->second.role == ModuleRole::kEmbedding;
  return of_embedding == embedding || (base.tied && name == base.names.embedding);
}

// AutoModel gives the body alone, so the paths in it lack the body's name.
bool IsOfBareModel(const std::string& key, const ModuleNames& names) {
  const std::string whole = names.Rewrap(absl::StrCat(names.body, ".", key), nullptr);
  return whole.starts_with(absl::StrCat(names.body, ".", names.blocks, ".")) ||
         whole.starts_with(names.embedding + ".");
}

absl::Status Sort(const StoredTensor& tensor, const std::string& plain_key, const BaseModules& base,
                  PeftTensors& sorted) {
  const ModuleNames& names = base.names;
  if (const std::string_view tower = names.TowerOf(plain_key); !tower.empty()) {
    ++sorted.on_towers[std::string(tower)];
    return absl::OkStatus();
  }
  if (absl::c_linear_search(tensor.shape, 0)) {
    return tensor.Error(
        "is empty, as DeepSpeed ZeRO-3 and FSDP leave a parameter that was not gathered; save "
        "again with stage3_gather_16bit_weights_on_model_save or a full state dict");
  }
  if (std::string_view rest = plain_key;
      absl::ConsumePrefix(&rest, kLabelHead) && absl::ConsumePrefix(&rest, ".")) {
    const bool added = sorted.label_head.emplace(rest, tensor).second;
    return added ? absl::OkStatus() : tensor.Error("is stored twice");
  }
  if (const std::string stack = AsExpertBiases(plain_key, names.experts); !stack.empty()) {
    const bool added = sorted.expert_biases.emplace(stack, tensor).second;
    return added ? absl::OkStatus() : tensor.Error("is stored twice");
  }
  const std::string key = AsWeightOfModule(plain_key, base);
  for (const Suffix& suffix : kSuffixes) {
    std::string_view path = key;
    if (!absl::ConsumeSuffix(&path, suffix.text)) continue;
    const bool of_pair = suffix.slot == &ModuleTensors::a || suffix.slot == &ModuleTensors::b;
    if (of_pair && !TakesPair(path, suffix.text.starts_with(".lora_embedding"), base)) break;
    if (sorted.wrapping == nullptr) sorted.wrapping = names.WrappingOf(path);
    std::optional<StoredTensor>& slot = sorted.modules[std::string(path)].*suffix.slot;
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

absl::StatusOr<PeftTensors> OpenPeftTensors(const std::filesystem::path& folder,
                                            const BaseModules& base) {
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
  PeftTensors sorted;
  std::string adapter;
  std::vector<std::pair<const StoredTensor*, std::string>> keys;
  keys.reserve(tensors->size());
  for (const auto& [name, tensor] : *tensors) {
    ASSIGN_OR_RETURN(std::string key, PlainKey(tensor, adapter));
    if (!sorted.bare && IsOfBareModel(key, base.names)) sorted.bare = tensor;
    keys.emplace_back(&tensor, std::move(key));
  }
  const std::string missing_start = sorted.bare ? base.names.body + "." : "";
  for (const auto& [tensor, key] : keys) {
    RETURN_IF_ERROR(Sort(*tensor, missing_start + key, base, sorted));
  }
  for (auto& [path, module] : sorted.modules) {
    if (!module.weight) std::swap(module.weight, module.copied_weight);
    if (module.a && !module.b) return module.a->Error("has no lora_B beside it");
    for (const auto* needs_a : {&module.b, &module.lora_bias, &module.magnitude}) {
      if (*needs_a && !module.a) return (*needs_a)->Error("has no lora_A beside it");
    }
  }
  return sorted;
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

absl::StatusOr<at::Tensor> DigestingReader::ReadFloats(const StoredTensor& tensor,
                                                       at::IntArrayRef shape) {
  return ReadAs(tensor, shape, at::kFloat);
}

absl::StatusOr<at::Tensor> DigestingReader::ReadVector(const std::optional<StoredTensor>& tensor,
                                                       int64_t size) {
  if (!tensor) return at::Tensor();
  return ReadFloats(*tensor, {size});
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
