#include "backends/parallel/weights_sample.h"

#include <algorithm>
#include <bit>

#include "backends/models/read_description.h"
#include "backends/weights/tensor_index.h"
#include "c10/util/accumulate.h"
#include "common/sha256.h"

namespace loraplex {

std::string SampleWeights(const std::filesystem::path& folder) {
  // Each read may be a round trip to a file server.
  constexpr size_t kMostTensors = 2048;
  constexpr int64_t kSampleBytes = 512;
  const absl::StatusOr<ModelDescription> model = ReadModelDescription(folder);
  TensorIndex tensors;
  if (!model.ok() || !tensors.Open(folder, model->names).ok()) return "";
  Sha256Stream digest;
  for (const auto& [name, tensor] : tensors.all()) {
    // By name, since a stride might pass over the same module in every layer.
    const uint64_t lot = std::bit_cast<std::array<uint64_t, 4>>(Sha256(name))[0];
    if (lot % tensors.all().size() >= kMostTensors) continue;
    const int64_t bytes = c10::multiply_integers(tensor.shape) * c10::elementSize(tensor.dtype);
    std::string sample(std::min(bytes, kSampleBytes), '\0');
    const int64_t middle = tensor.offset + (bytes - std::ssize(sample)) / 2;
    if (!tensor.file->Read(middle, std::ssize(sample), sample.data()).ok()) return "";
    digest.Add(name);
    digest.Add(sample);
  }
  return digest.FinishHex();
}

}  // namespace loraplex
