#include "backends/memory_check.h"

#include <algorithm>
#include <string>
#include <variant>

#include "absl/strings/str_format.h"
#include "backends/models/module_names.h"
#include "backends/weights/tensor_index.h"
#include "c10/util/accumulate.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

std::string InGiB(double bytes) { return absl::StrFormat("%.2f GiB", bytes / (1 << 30)); }

// The values of a block's matrices, for each element of the residual stream.
double BlockRows(const BlockSpec& block) {
  const AttentionSpec& attention = block.attention;
  const double rows = 2.0 * (attention.heads + attention.kv_heads) * attention.head_dim;
  if (const auto* moe = std::get_if<MoeSpec>(&block.feed_forward)) {
    return rows + 3.0 * moe->experts * moe->width + 3.0 * moe->shared_width;
  }
  return rows + 3.0 * std::get<MlpSpec>(block.feed_forward).width;
}

// A quantized checkpoint may store each module in another way, so only its files tell its size.
absl::StatusOr<double> StoredBytes(const std::filesystem::path& folder, bool tied,
                                   int64_t value_bytes) {
  TensorIndex tensors;
  RETURN_IF_ERROR(tensors.Open(folder));
  double total = 0;
  for (const auto& [name, tensor] : tensors.all()) {
    if (tied && name.starts_with(kHeadModule)) continue;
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

absl::StatusOr<double> LeastWeightBytes(const ExecutorOptions& options, const ModelConfig& config,
                                        const Checkpoint& checkpoint, Quantizer::Scheme scheme,
                                        int64_t value_bytes) {
  const bool tied = config.vocabulary.tied;
  if (checkpoint.IsQuantized()) return StoredBytes(options.model_folder, tied, value_bytes);
  const auto plain = static_cast<double>(value_bytes);
  const double head = scheme == Quantizer::Scheme::kNone ? plain : 1;
  const double matrix = scheme == Quantizer::Scheme::kW4A16 ? 0.5 : head;
  double bytes = config.vocabulary.tokens * (tied ? head : head + plain);
  for (const BlockSpec& block : config.blocks) bytes += BlockRows(block) * matrix;
  return bytes * config.stream.hidden;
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
