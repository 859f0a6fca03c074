#include "backends/memory_check.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "backends/weights/tensor_index.h"
#include "c10/util/accumulate.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

std::string InGiB(double bytes) { return absl::StrFormat("%.2f GiB", bytes / (1 << 30)); }

// A quantized checkpoint may store each module in another way, so only its files tell its size.
absl::StatusOr<double> StoredBytes(const std::filesystem::path& folder, const ModuleNames& names,
                                   bool tied, int64_t value_bytes) {
  TensorIndex tensors;
  RETURN_IF_ERROR(tensors.Open(folder, names));
  double total = 0;
  for (const auto& [name, tensor] : tensors.all()) {
    if (tied && name.starts_with(names.head)) continue;
    auto bytes = static_cast<double>(c10::elementSize(tensor.dtype));
    if (c10::isFloatingType(tensor.dtype)) bytes = std::min<double>(bytes, value_bytes);
    total += bytes * c10::multiply_integers(tensor.shape);
  }
  return total;
}

absl::Status WeightsDoNotFit(double needed, std::string_view place, double available) {
  return absl::ResourceExhaustedError(
      absl::StrCat("the weights need at least ", InGiB(needed), " ", place, ", and ",
                   InGiB(available), " is available; quantize the model, or spread it further"));
}

}  // namespace

absl::StatusOr<double> LeastWeightBytes(const ExecutorOptions& options, const BaseModules& base,
                                        bool tied, const Checkpoint& checkpoint,
                                        int64_t value_bytes) {
  if (checkpoint.IsQuantized())
    return StoredBytes(options.model_folder, base.names, tied, value_bytes);
  const auto plain = static_cast<double>(value_bytes);
  const double head = options.quantize == Quantization::kNone ? plain : 1;
  const double projection = options.quantize == Quantization::kW4A16 ? 0.5 : head;
  double bytes = 0;
  for (const auto& [name, module] : base.modules) {
    const double values = 1.0 * module.outputs * module.inputs;
    if (module.role == ModuleRole::kProjection) bytes += values * projection;
    if (module.role == ModuleRole::kHead) bytes += values * head;
    if (module.role == ModuleRole::kEmbedding && !tied) bytes += values * plain;
  }
  return bytes;
}

absl::Status CheckDeviceMemory(const ExecutorOptions& rank_options, double weight_bytes,
                               int64_t free_bytes) {
  const double share = weight_bytes / rank_options.tensor_parallel;
  return share <= free_bytes ? absl::OkStatus() : WeightsDoNotFit(share, "on each GPU", free_bytes);
}

absl::StatusOr<int64_t> FitKvCacheOnHost(const ExecutorOptions& rank_options, double weight_bytes) {
  // The flags, and so the messages, count a process's ranks together.
  const double ranks = 1.0 * rank_options.tensor_parallel / rank_options.nodes;
  const double available = ranks * rank_options.host_memory_bytes;
  const double weights = weight_bytes / rank_options.nodes;
  const double kv = ranks * rank_options.kv_cache_bytes;
  if (weights >= available) return WeightsDoNotFit(weights, "of this host's memory", available);
  if (rank_options.kv_cache_is_default) {
    return static_cast<int64_t>(std::min(kv, (available - weights) / 2) / ranks);
  }
  if (weights + kv <= available) return rank_options.kv_cache_bytes;
  return absl::ResourceExhaustedError(
      absl::StrCat("--kv_cache_bytes is ", InGiB(kv), " and the weights need at least ",
                   InGiB(weights), ", but only ", InGiB(available), " of memory is available"));
}

}  // namespace loraplex
