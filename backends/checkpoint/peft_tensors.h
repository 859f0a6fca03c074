#ifndef LORAPLEX_BACKENDS_CHECKPOINT_PEFT_TENSORS_H_
#define LORAPLEX_BACKENDS_CHECKPOINT_PEFT_TENSORS_H_

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "backends/checkpoint/safetensors.h"

struct evp_md_ctx_st;

namespace loraplex {

// The tensors that adapter_model.safetensors holds for one module. A and B come together.
struct ModuleTensors {
  std::optional<StoredTensor> a;
  std::optional<StoredTensor> b;
  std::optional<StoredTensor> weight;
};
// By path, as the adapter spells it.
using PeftTensors = std::map<std::string, ModuleTensors>;

// Sorts the file's tensors by module, and refuses any of a kind that Loraplex does not apply.
absl::StatusOr<PeftTensors> OpenPeftTensors(const std::filesystem::path& folder);

// Reads tensors, and digests exactly the bytes that it read, so that a digest is true even of a
// file that changes meanwhile.
class DigestingReader {
 public:
  explicit DigestingReader(at::ScalarType dtype);

  void Mix(std::string_view text);
  // The tensor in `dtype`, if it has that shape and is finite.
  absl::StatusOr<at::Tensor> Read(const StoredTensor& tensor, at::IntArrayRef shape);
  // Hex SHA-256. Ends the reader's use.
  std::string Finish();

 private:
  at::ScalarType dtype_;
  std::shared_ptr<evp_md_ctx_st> digest_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_CHECKPOINT_PEFT_TENSORS_H_
