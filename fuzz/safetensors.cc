// The input is a safetensors file. So that a header can change its length, one that begins with `{`
// is the header, a null byte and the data.

#include "backends/weights/safetensors.h"

#include <cstdint>
#include <string>

#include "fuzz/target.h"

namespace loraplex {
namespace {

std::string ToFile(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const uint64_t length = input.substr(0, input.find('\0')).size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  return file.append(input).erase(sizeof(length) + length, 1);
}

}  // namespace

void Fuzz(std::string_view input) {
  constexpr const char* kName = "model.safetensors";
  const std::string file = ToFile(input);
  const absl::StatusOr<StoredTensors> tensors =
      OpenSafetensors(WriteScratchFile(kName, file) / kName);
  if (!Accepted(tensors.status())) return;

  // Every tensor that the header admits can be read, and is the bytes at its place.
  for (const auto& [name, stored] : *tensors) {
    const absl::StatusOr<at::Tensor> values = stored.Read();
    Require(values.ok() && values->sizes().equals(stored.shape));
    const std::string_view bytes(static_cast<const char*>(values->data_ptr()), values->nbytes());
    Require(file.compare(stored.offset, bytes.size(), bytes) == 0);
    Accepted(stored.ToFinite(*values, at::kHalf).status());
    if (stored.shape.size() == 2 && !bytes.empty()) {
      const Range rows{stored.shape[0] / 2, stored.shape[0]};
      const Range columns{stored.shape[1] / 2, stored.shape[1]};
      const absl::StatusOr<at::Tensor> corner = stored.Read(rows, columns);
      Require(corner.ok());
      const size_t last_row = columns.size() * corner->element_size();
      const char* end = static_cast<const char*>(corner->data_ptr()) + corner->nbytes();
      Require(bytes.ends_with(std::string_view(end - last_row, last_row)));
    }
  }
}

}  // namespace loraplex
