#include "backends/checkpoint/peft_tensors.h"

#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "backends/checkpoint/module_names.h"
#include "common/status_macros.h"
#include "openssl/evp.h"
#include "openssl/sha.h"

namespace loraplex {
namespace {

constexpr char kFile[] = "adapter_model.safetensors";

struct Suffix {
  std::string_view text;
  std::optional<StoredTensor> ModuleTensors::* slot;
  // The only module that may have it, if any.
  std::string_view module;
};

constexpr Suffix kSuffixes[] = {
    {".lora_embedding_A", &ModuleTensors::a, kEmbeddingModule},
    {".lora_embedding_B", &ModuleTensors::b, kEmbeddingModule},
    {".lora_A.weight", &ModuleTensors::a},
    {".lora_B.weight", &ModuleTensors::b},
    {".base_layer.weight", &ModuleTensors::weight},
    {".weight", &ModuleTensors::weight, kEmbeddingModule},
    {".weight", &ModuleTensors::weight, kHeadModule},
};

absl::Status Sort(const StoredTensor& tensor, PeftTensors& modules) {
  std::string_view key = tensor.name;
  if (!absl::ConsumePrefix(&key, "base_model.model.")) {
    return tensor.Error("binds to no module: PEFT's keys start with base_model.model.");
  }
  for (const Suffix& suffix : kSuffixes) {
    std::string_view path = key;
    if (!absl::ConsumeSuffix(&path, suffix.text)) continue;
    if (!suffix.module.empty() && path != suffix.module) continue;
    if (path == kEmbeddingModule && suffix.text.starts_with(".lora_") && suffix.module.empty())
      break;
    std::optional<StoredTensor>& slot = modules[std::string(path)].*suffix.slot;
    if (slot) return tensor.Error("is stored twice");
    slot = tensor;
    return absl::OkStatus();
  }
  return tensor.Error("is of a kind that is not supported");
}

}  // namespace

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
    if (module.b && !module.a) return module.b->Error("has no lora_A beside it");
  }
  return modules;
}

DigestingReader::DigestingReader(at::ScalarType dtype)
    : dtype_(dtype), digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit(digest_.get(), EVP_sha256());
}

void DigestingReader::Mix(std::string_view text) {
  const uint64_t size = text.size();
  EVP_DigestUpdate(digest_.get(), &size, sizeof(size));
  EVP_DigestUpdate(digest_.get(), text.data(), size);
}

absl::StatusOr<at::Tensor> DigestingReader::Read(const StoredTensor& tensor,
                                                 at::IntArrayRef shape) {
  RETURN_IF_ERROR(tensor.ExpectShape(shape));
  ASSIGN_OR_RETURN(const at::Tensor values, tensor.Read());
  Mix(absl::StrCat(tensor.name, ShapeText(shape), at::toString(tensor.dtype)));
  Mix({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  return tensor.ToFinite(values, dtype_);
}

std::string DigestingReader::Finish() {
  std::string bytes(SHA256_DIGEST_LENGTH, '\0');
  EVP_DigestFinal(digest_.get(), reinterpret_cast<unsigned char*>(bytes.data()), nullptr);
  return absl::BytesToHexString(bytes);
}

}  // namespace loraplex
