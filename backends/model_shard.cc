#include "backends/model_shard.h"

#include <algorithm>
#include <utility>

#include "ATen/Parallel.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "backends/kernels/reference/reference_kernels.h"
#include "backends/layers/adapter_binder.h"
#include "backends/memory_check.h"
#include "backends/models/calibration.h"
#include "backends/models/module_names.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using NamedType = std::pair<std::string_view, at::ScalarType>;
constexpr NamedType kTypes[] = {
    {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}};

// A step of this many tokens fills the device, and a longer one would only pause the decodes more.
constexpr int32_t kCpuStepTokens = 512;
constexpr int32_t kGpuStepTokens = 4096;

// "auto" is what the config says, or else how the weights are stored.
absl::StatusOr<NamedType> ChooseType(std::string_view flag, const ModelConfig& config,
                                     const Checkpoint& checkpoint) {
  const std::string_view name = flag == "auto" ? config.dtype : flag;
  for (const NamedType& type : kTypes) {
    if (type.first == name) return type;
  }
  if (flag != "auto") return Invalid("--dtype must be auto, float32, bfloat16 or float16");
  for (const NamedType& type : kTypes) {
    if (type.second == checkpoint.StoredType(kEmbeddingModule)) return type;
  }
  return kTypes[0];
}

ExpertPlacement PlacementOf(const ExecutorOptions& options) {
  if (!options.expert_parallel) return ExpertPlacement::kSliced;
  return options.expert_dispatch == "all_to_all" ? ExpertPlacement::kAllToAll
                                                 : ExpertPlacement::kWhole;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ModelShard>> ModelShard::Load(const ExecutorOptions& options,
                                                             Group& group) {
  if (options.device != "auto" && options.device != "cpu" && options.device != "cuda") {
    return Invalid("--device must be auto, cpu or cuda");
  }
  if (options.backend != "tuned" && options.backend != "reference") {
    return Invalid("--backend must be tuned or reference");
  }
  if (options.kv_cache_dtype != "auto" && options.kv_cache_dtype != "fp8") {
    return Invalid("--kv_cache_dtype must be auto or fp8");
  }
  std::unique_ptr<ModelShard> shard(new ModelShard());
  if (options.device != "cpu") {
    ASSIGN_OR_RETURN(shard->accelerator_, OpenAccelerator(options, group));
  }
  Accelerator* const accelerator = shard->accelerator_.get();
  RETURN_IF_ERROR(shard->LoadWeights(options, accelerator ? accelerator->group() : group));

  const bool staged = accelerator != nullptr && options.backend == "tuned";
  shard->runner_ = staged
                       ? accelerator->NewRunner(*shard->kernels_, shard->decoder_, shard->sites_,
                                                PlacementOf(options), shard->info_.max_step_tokens)
                       : NewPlainRunner(*shard->kernels_, shard->decoder_);
  Accelerator::Shares shares{.kv_bytes = shard->host_kv_bytes_};
  if (accelerator != nullptr) {
    ASSIGN_OR_RETURN(shares, accelerator->DivideMemory([&] { return shard->RunLargestStep(); },
                                                       shard->UsualAdapterBytes()));
  }
  // The reference kernels load adapters straight onto their device.
  if (staged) shard->info_.adapter_device_bytes = shares.adapter_bytes;
  RETURN_IF_ERROR(shard->AllocateKv(shares.kv_bytes));
  RETURN_IF_ERROR(shard->runner_->Prepare(shard->caches_, shares.adapter_bytes));
  return shard;
}

absl::Status ModelShard::LoadWeights(const ExecutorOptions& options, Group& group) {
  ASSIGN_OR_RETURN(const Quantizer::Scheme scheme, Quantizer::ParseScheme(options.quantize));
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(options.model_folder));
  RETURN_IF_ERROR(CheckLayout(config, group.size(), PlacementOf(options)));
  if (options.random_weights) {
    checkpoint_ = accelerator_ ? RandomCheckpoint(accelerator_->device()) : RandomCheckpoint();
  } else {
    ASSIGN_OR_RETURN(checkpoint_, OpenCheckpoint(options.model_folder));
  }
  ASSIGN_OR_RETURN(const NamedType type, ChooseType(options.dtype, config, *checkpoint_));
  ASSIGN_OR_RETURN(
      const double weight_bytes,
      LeastWeightBytes(options, config, *checkpoint_, scheme, c10::elementSize(type.second)));
  if (accelerator_) {
    RETURN_IF_ERROR(CheckDeviceMemory(options, weight_bytes, accelerator_->FreeBytes()));
  } else {
    ASSIGN_OR_RETURN(host_kv_bytes_, FitKvCacheOnHost(options, weight_bytes));
  }
  kernels_ = NewKernels(options, type.second);

  InputPeaks peaks;
  if (scheme == Quantizer::Scheme::kW8A8) {
    // Kernels of its own, so that the memory of the model that it runs goes back whole.
    ASSIGN_OR_RETURN(peaks, Calibrate(*checkpoint_, *NewKernels(options, type.second), group,
                                      config, PlacementOf(options), options.calibration_tokens));
  }
  Loader loader{*checkpoint_, *kernels_, sites_, {scheme, config.vocabulary.tied, &peaks}};
  ASSIGN_OR_RETURN(decoder_, Decoder::Load(loader, group, config, PlacementOf(options)));
  ASSIGN_OR_RETURN(original_,
                   OriginalModel::Open(options.original_model, options.model_folder, *checkpoint_,
                                       sites_.modules(), config.blocks[0].attention.head_dim));
  const int32_t suitable_tokens = accelerator_ ? kGpuStepTokens : kCpuStepTokens;
  info_ = {
      .architecture = config.architecture,
      .dtype = std::string(type.first),
      .backend = kernels_->name(),
      .vocab_size = static_cast<int32_t>(config.vocabulary.tokens),
      .max_positions = config.max_positions,
      .eos_token_ids = config.eos_token_ids,
      .max_step_tokens = options.max_step_tokens > 0 ? options.max_step_tokens : suitable_tokens,
      .kv_block_tokens = kKvBlockTokens,
      .weight_bytes = loader.weight_bytes};
  return absl::OkStatus();
}

std::unique_ptr<Kernels> ModelShard::NewKernels(const ExecutorOptions& options,
                                                at::ScalarType dtype) const {
  const bool reference = options.backend == "reference";
  const bool float8_kv = options.kv_cache_dtype == "fp8";
  // Beside the tuned CPU kernels, LibTorch's own threads would spin on their cores after each small
  // copy.
  at::set_num_threads(reference || accelerator_ ? options.threads : 1);
  if (reference) {
    return std::make_unique<ReferenceKernels>(accelerator_ ? accelerator_->device() : at::kCPU,
                                              dtype, float8_kv);
  }
  return accelerator_ ? accelerator_->NewKernels(dtype, float8_kv)
                      : NewCpuKernels(dtype, options.threads, float8_kv);
}

// This rank's share of an adapter of rank 16 on every matrix.
int64_t ModelShard::UsualAdapterBytes() const {
  constexpr int64_t kRank = 16;
  int64_t values = 0;
  for (const std::vector<MatrixSlice>& site : sites_.sites()) {
    for (const MatrixSlice& slice : site)
      values += kRank * (slice.rows.size() + slice.columns.size());
  }
  return values * static_cast<int64_t>(c10::elementSize(kernels_->dtype()));
}

// Sequences of one block each, with every row scored. Each layer is done with the cache when the
// next begins, so one serves them all.
absl::Status ModelShard::RunLargestStep() {
  StepPlan plan{.tokens = std::vector<int32_t>(info_.max_step_tokens)};
  for (int32_t row = 0; row < info_.max_step_tokens; ++row) {
    const auto block = static_cast<int32_t>(row / kKvBlockTokens);
    plan.positions.push_back(static_cast<int32_t>(row % kKvBlockTokens));
    if (plan.positions.back() == 0) {
      plan.sequences.push_back({.first_row = row, .first_block = block});
      plan.block_tables.push_back(block);
    }
    ++plan.sequences.back().num_rows;
    plan.head_rows.push_back({.row = row, .token = 0});
  }
  const std::vector<KvCache> caches(
      decoder_.layers(), kernels_->NewKvCache(decoder_.head_shape(), std::ssize(plan.sequences)));
  ASSIGN_OR_RETURN(const PendingStep step, runner_->Start(plan, {}, caches));
  return step().status();
}

absl::Status ModelShard::AllocateKv(int64_t budget) {
  const HeadShape& shape = decoder_.head_shape();
  const auto block_bytes =
      static_cast<int64_t>(decoder_.layers() * kernels_->NewKvCache(shape, 1).blocks.nbytes());
  // Token counts must fit in 32 bits.
  const int64_t blocks = std::min(budget / block_bytes, INT32_MAX / kKvBlockTokens - 1);
  if (blocks == 0) {
    return Invalid("--kv_cache_bytes leaves a rank ", budget, " bytes, and one block of ",
                   kKvBlockTokens, " tokens needs ", block_bytes);
  }
  const int64_t spare_blocks = accelerator_ ? 1 : 0;
  for (int64_t layer = 0; layer < decoder_.layers(); ++layer) {
    caches_.push_back(kernels_->NewKvCache(shape, blocks + spare_blocks));
  }
  info_.kv_blocks = static_cast<int32_t>(blocks);
  info_.kv_cache_bytes = blocks * block_bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::pair<Adapter, AdapterInfo>> ModelShard::LoadAdapter(
    const AdapterSource& source) const {
  Bind();
  ASSIGN_OR_RETURN(PeftAdapter read, ReadPeftAdapter(source, sites_.modules(), info_.architecture,
                                                     kernels_->dtype()));
  RETURN_IF_ERROR(original_.Rebase(read, *checkpoint_, sites_.modules()));
  ASSIGN_OR_RETURN(auto bound, AdapterBinder::Bind(read, sites_, *checkpoint_, *kernels_));
  if (bound.second.bytes <= source.max_bytes) return bound;
  return OverBudget(bound.second.bytes, source);
}

absl::StatusOr<PendingStep> ModelShard::Start(const StepPlan& plan,
                                              std::span<const Adapter* const> adapters) {
  Bind();
  return runner_->Start(plan, adapters, caches_);
}

PendingCopies ModelShard::MoveAdapters(std::span<const AdapterHandle> off,
                                       std::span<const NamedAdapter> on) {
  Bind();
  return runner_->MoveAdapters(off, on);
}

void ModelShard::Bind() const {
  if (accelerator_) accelerator_->Bind();
}

}  // namespace loraplex
