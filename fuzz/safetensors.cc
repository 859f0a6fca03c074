// The input is a safetensors file. So that a header can change its length, one that begins with `{`
// is the header, a null byte and the data. It is also read as a checkpoint with stacks of experts.

#include "backends/weights/safetensors.h"

#include <cstdint>
#include <string>

#include "backends/weights/checkpoint.h"
#include "fuzz/target.h"

namespace loraplex {
namespace {

std::string ToFile(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const uint64_t length = input.substr(0, input.find('\0')).size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  return file.append(input).erase(sizeof(length) + length, 1);
}

// Reads a corner of an expert's up projection, which is a whole module or half of a stored one.
void CheckExperts(const char* config, bool one_module) {
  const ModuleNames names{.experts = {.module = "experts",
                                      .gate = one_module ? "gate_up" : "gate",
                                      .up = one_module ? "gate_up" : "up",
                                      .down = "down",
                                      .gate_up_stack = "gate_up",
                                      .down_stack = "down",
                                      .transposed_stacks = one_module}};
  const auto checkpoint = OpenCheckpoint(WriteScratchFile("config.json", config), names);
  if (!Accepted(checkpoint.status())) return;
  const MatrixSlice slice{ExpertModule("experts", 0, names.experts.up), 2, 32, {1, 2}, {3, 32}};
  const absl::StatusOr<Matrix> matrix = (*checkpoint)->ReadMatrix(slice, at::kFloat);
  if (Accepted(matrix.status())) Require(Dequantize(*matrix).sizes().equals({1, 29}));
  Accepted((*checkpoint)->ReadBias(slice.module, slice.outputs).status());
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
  CheckExperts(R"({"quantization_config": {"quant_method": "mxfp4"}})", /*one_module=*/true);
  CheckExperts(R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 16]}})",
               /*one_module=*/false);
}

}  // namespace loraplex
