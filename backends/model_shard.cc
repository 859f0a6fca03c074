#include "backends/model_shard.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "ATen/Parallel.h"
#include "backends/checkpoint/module_names.h"
#include "backends/kernels/cpu/cpu_kernels.h"
#include "backends/kernels/reference/reference_kernels.h"
#include "backends/layers/adapter_binder.h"
#include "backends/models/calibration.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using NamedType = std::pair<std::string_view, at::ScalarType>;
constexpr NamedType kTypes[] = {
    {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}};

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

absl::StatusOr<std::unique_ptr<Kernels>> NewKernels(const ExecutorOptions& options,
                                                    at::ScalarType dtype) {
  if (options.device == "cuda") return Invalid("--device=cuda: this build runs on the CPU only");
  if (options.device != "auto" && options.device != "cpu") {
    return Invalid("--device must be auto, cpu or cuda");
  }
  if (options.backend == "reference") {
    at::set_num_threads(options.threads);
    return std::make_unique<ReferenceKernels>(at::kCPU, dtype);
  }
  if (options.backend != "tuned") return Invalid("--backend must be tuned or reference");
  // LibTorch's own threads would spin on the kernels' cores after each small copy.
  at::set_num_threads(1);
  return NewCpuKernels(dtype, options.threads);
}

ExpertPlacement PlacementOf(const ExecutorOptions& options) {
  if (!options.expert_parallel) return ExpertPlacement::kSliced;
  return options.expert_dispatch == "all_to_all" ? ExpertPlacement::kAllToAll
                                                 : ExpertPlacement::kWhole;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ModelShard>> ModelShard::Load(const ExecutorOptions& options,
                                                             Group& group) {
  ASSIGN_OR_RETURN(const Quantizer::Scheme scheme, Quantizer::ParseScheme(options.quantize));
  ASSIGN_OR_RETURN(const ModelConfig config, ReadModelConfig(options.model_folder));
  RETURN_IF_ERROR(CheckLayout(config, group.size(), PlacementOf(options)));
  std::unique_ptr<Checkpoint> checkpoint = RandomCheckpoint();
  if (!options.random_weights) {
    ASSIGN_OR_RETURN(checkpoint, OpenCheckpoint(options.model_folder));
  }
  ASSIGN_OR_RETURN(const NamedType type, ChooseType(options.dtype, config, *checkpoint));
  ASSIGN_OR_RETURN(std::unique_ptr<Kernels> kernels, NewKernels(options, type.second));

  std::unique_ptr<ModelShard> shard(new ModelShard(std::move(kernels), std::move(checkpoint)));
  InputPeaks peaks;
  if (scheme == Quantizer::Scheme::kW8A8) {
    // Kernels of its own, so that the memory of the model that it runs goes back whole.
    ASSIGN_OR_RETURN(kernels, NewKernels(options, type.second));
    ASSIGN_OR_RETURN(peaks, Calibrate(*shard->checkpoint_, *kernels, group, config,
                                      PlacementOf(options), options.calibration_tokens));
    kernels.reset();
  }
  Loader loader{*shard->checkpoint_,
                *shard->kernels_,
                shard->sites_,
                {scheme, config.vocabulary.tied, &peaks}};
  ASSIGN_OR_RETURN(shard->decoder_, Decoder::Load(loader, group, config, PlacementOf(options)));
  ASSIGN_OR_RETURN(
      shard->original_,
      OriginalModel::Open(options.original_model, options.model_folder, *shard->checkpoint_,
                          shard->sites_.modules(), config.blocks[0].attention.head_dim));
  shard->info_ = {.architecture = config.architecture,
                  .dtype = std::string(type.first),
                  .backend = shard->kernels_->name(),
                  .vocab_size = static_cast<int32_t>(config.vocabulary.tokens),
                  .max_positions = config.max_positions,
                  .eos_token_ids = config.eos_token_ids,
                  .max_step_tokens = options.max_step_tokens,
                  .kv_block_tokens = kKvBlockTokens,
                  .weight_bytes = loader.weight_bytes};
  RETURN_IF_ERROR(shard->AllocateKv(options.kv_cache_bytes));
  return shard;
}

ModelShard::ModelShard(std::unique_ptr<Kernels> kernels, std::unique_ptr<Checkpoint> checkpoint)
    : kernels_(std::move(kernels)),
      checkpoint_(std::move(checkpoint)),
      scratch_(kernels_->activations()) {}

absl::Status ModelShard::AllocateKv(int64_t budget) {
  const HeadShape& shape = decoder_.head_shape();
  const auto block_bytes =
      static_cast<int64_t>(decoder_.layers() * kernels_->NewKvCache(shape, 1).blocks.nbytes());
  // Token counts must fit in 32 bits.
  const int64_t blocks = std::min(budget / block_bytes, INT32_MAX / kKvBlockTokens);
  if (blocks == 0) {
    return Invalid("--kv_cache_bytes leaves a rank ", budget, " bytes, and one block of ",
                   kKvBlockTokens, " tokens needs ", block_bytes);
  }
  for (int64_t layer = 0; layer < decoder_.layers(); ++layer) {
    caches_.push_back(kernels_->NewKvCache(shape, blocks));
  }
  info_.kv_blocks = static_cast<int32_t>(blocks);
  info_.kv_cache_bytes = blocks * block_bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::pair<Adapter, AdapterInfo>> ModelShard::LoadAdapter(
    const AdapterSource& source) const {
  ASSIGN_OR_RETURN(PeftAdapter read, ReadPeftAdapter(source, sites_.modules(), kernels_->dtype()));
  RETURN_IF_ERROR(original_.Rebase(read));
  ASSIGN_OR_RETURN(auto bound, AdapterBinder::Bind(read, sites_, *checkpoint_, *kernels_));
  if (bound.second.bytes <= source.max_bytes) return bound;
  return OverBudget(bound.second.bytes, source);
}

absl::StatusOr<StepResult> ModelShard::Run(const StepPlan& plan,
                                           std::span<const Adapter* const> adapters) {
  const Scratch::Scope scope(scratch_);
  std::vector<int32_t> tokens = plan.tokens;
  for (int32_t& token : tokens) {
    if (token < 0) token = sampled_.at(StandInToken(token));
  }

  std::vector<int32_t> row_adapters(tokens.size(), -1);
  std::vector<const Adapter*> distinct;
  std::deque<Adapter> mixes;
  for (size_t next = 0; next < adapters.size();) {
    const AdapterSegment& segment = plan.segments[next];
    std::vector<Adapter::Share> shares;
    for (; next < adapters.size() && plan.segments[next].first_row == segment.first_row; ++next) {
      shares.push_back({adapters[next], plan.segments[next].weight});
    }
    std::fill_n(&row_adapters[segment.first_row], segment.num_rows,
                static_cast<int32_t>(distinct.size()));
    const bool alone = shares.size() == 1 && segment.weight == 1;
    distinct.push_back(alone ? shares[0].adapter : &mixes.emplace_back(Adapter::Mix(shares)));
  }
  ExpertUse expert_use;
  Pass pass{.kernels = *kernels_,
            .scratch = scratch_,
            .adapters = distinct,
            .expert_use = &expert_use,
            .long_runs = tokens.size() > plan.sequences.size()};
  if (!distinct.empty()) pass.AssignAdapters(std::move(row_adapters));

  StepResult result;
  ASSIGN_OR_RETURN(result.head_rows, decoder_.Run(pass, plan, scratch_.Upload(tokens), caches_));
  sampled_.clear();
  for (const HeadResult& row : result.head_rows) sampled_.push_back(row.token);
  if (expert_use.layers > 0) {
    result.experts_touched =
        expert_use.touched.item<float>() / static_cast<float>(expert_use.layers);
  }
  return result;
}

}  // namespace loraplex
