#ifndef LORAPLEX_BACKENDS_PEFT_PEFT_TENSORS_H_
#define LORAPLEX_BACKENDS_PEFT_PEFT_TENSORS_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/peft/base_modules.h"
#include "backends/weights/safetensors.h"
#include "common/sha256.h"

namespace loraplex {

// ModuleTensors are those that adapter_model.safetensors holds for one module. A and B come
// together.
struct ModuleTensors {
  std::optional<StoredTensor> a;
  std::optional<StoredTensor> b;
  std::optional<StoredTensor> lora_bias;
  std::optional<StoredTensor> magnitude;
  std::optional<StoredTensor> bias;
  // These are stored under the module's own name, under a wrapper's name for the base's weight, and
  // under its name for the adapter's copy. A copy that stands alone is in `weight`.
  std::optional<StoredTensor> weight;
  std::optional<StoredTensor> base_weight;
  std::optional<StoredTensor> copied_weight;
  std::optional<StoredTensor> token_rows;

  // Returns all that are present, `a` first.
  std::vector<const StoredTensor*> all() const;
};
// PeftTensors is all of adapter_model.safetensors.
struct PeftTensors {
  // These are the language model's, by path as the adapter spells it. A vector or a constant is the
  // weight of a module with the tensor's name. The paths of a bare model get ModuleNames::body put
  // before them.
  std::map<std::string, ModuleTensors> modules;
  // These are the stacks of experts' biases, by the tensor's name.
  std::map<std::string, StoredTensor> expert_biases;
  // This is what was around the language model in training, or null. It points into the names.
  const ModuleNames::Wrapping* wrapping = nullptr;
  // This counts the tensors on each tower that is not served.
  std::map<std::string, int> on_towers;
  // These are those of a classifier's head, by what follows kLabelHead in their names.
  std::map<std::string, StoredTensor> label_head;
  // If the trained model was a bare one, with no head, this is a tensor whose name shows it.
  std::optional<StoredTensor> bare;
};

// transformers gives the classifier's head this name in every family.
inline constexpr char kLabelHead[] = "score";

// Sorts the file's tensors by module, and refuses any of a kind that Loraplex does not apply. Keys
// may be spelled as save_pretrained spells them, or as a model's own state dict does.
absl::StatusOr<PeftTensors> OpenPeftTensors(const std::filesystem::path& folder,
                                            const BaseModules& base);

inline constexpr char kNoModule[] = "binds to no module of this base model";
inline constexpr char kNoBias[] = "replaces a bias that this base model does not have";

// Tells an A whose rank disagrees with the config from one whose width disagrees with the base.
absl::Status CheckRank(const StoredTensor& a, int64_t expected_rows, int64_t rank);

// A DigestingReader reads tensors, and digests exactly the bytes that it read, so that a digest is
// true even of a file that changes meanwhile.
class DigestingReader {
 public:
  explicit DigestingReader(at::ScalarType dtype) : dtype_(dtype) {}

  void Mix(std::string_view text);
  // Returns the tensor in `dtype`, if it has that shape and is finite.
  absl::StatusOr<at::Tensor> Read(const StoredTensor& tensor, at::IntArrayRef shape);
  // These return the same as float32. The second gives an undefined tensor if there is none.
  absl::StatusOr<at::Tensor> ReadFloats(const StoredTensor& tensor, at::IntArrayRef shape);
  absl::StatusOr<at::Tensor> ReadVector(const std::optional<StoredTensor>& tensor, int64_t size);
  // Returns the SHA-256 in hex. The reader cannot be used after that.
  std::string Finish() { return digest_.FinishHex(); }

 private:
  absl::StatusOr<at::Tensor> ReadAs(const StoredTensor& tensor, at::IntArrayRef shape,
                                    at::ScalarType dtype);

  at::ScalarType dtype_;
  Sha256Stream digest_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PEFT_PEFT_TENSORS_H_
