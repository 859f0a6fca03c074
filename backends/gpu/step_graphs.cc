#include "backends/gpu/step_graphs.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "backends/checkpoint/module_names.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

// Entries of block tables in a step, the padding's included: contexts of 32 million tokens.
constexpr int64_t kMaxBlocks = int64_t{1} << 20;

// Without a graph, a chunk of more rows that sees more positions gets a library's attention.
constexpr int32_t kLongChunkRows = 512;
constexpr int32_t kLongChunkContext = 2048;
// A mixed graph has room for many decodes, so it splits the context of each only a little.
constexpr int32_t kLongDecodeContext = 8192;

int32_t PowerBelow(int32_t rows) { return static_cast<int32_t>(std::bit_floor<uint32_t>(rows)); }

// 1, 2, 4, 8, and then steps of 8 or a quarter of the last power of two, whichever is more.
int32_t NextDecodeRows(int32_t rows) {
  return rows < 8 ? 2 * rows : rows + std::max(8, PowerBelow(rows) / 4);
}

// These are finer, since a step of many rows pays for each of them.
constexpr int32_t kLeastMixedRows = 32;
int32_t NextMixedRows(int32_t rows) {
  return rows + std::max(kLeastMixedRows, PowerBelow(rows) / 8);
}

bool HasLongContext(const StepPlan& plan) {
  return std::ranges::any_of(plan.sequences, [&](const SequenceRows& sequence) {
    const int32_t context = plan.positions[sequence.first_row] + sequence.num_rows;
    return sequence.num_rows == 1
               ? context > kLongDecodeContext
               : sequence.num_rows > kLongChunkRows && context > kLongChunkContext;
  });
}

// It goes by the whole adapter, since a rank may hold none of the modules with the largest rank.
bool FitsGraphs(const Adapter& adapter, int64_t vocabulary) {
  int64_t room = 0;
  for (const int32_t rank : adapter.max_ranks()) room += cuda::RoomFor(rank);
  return adapter.only_records() && adapter.tokens() == vocabulary && room <= StepGraphs::kMaxRank;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StepGraphs>> StepGraphs::Capture(const GpuShard& shard,
                                                                StepStager& stager,
                                                                std::span<const KvCache> caches,
                                                                GraphLimits limits) {
  const auto spare_block = static_cast<int32_t>(caches[0].blocks.size(0) - 1);
  std::unique_ptr<StepGraphs> graphs(new StepGraphs(shard, stager, spare_block, limits));
  // The largest first, so that the others fit in the memory that it leaves.
  for (std::vector<Bucket>* buckets : {&graphs->mixed_buckets_, &graphs->decode_buckets_}) {
    for (Bucket& bucket : *buckets | std::views::reverse) {
      ASSIGN_OR_RETURN(bucket.adapted, graphs->CaptureOne(caches, bucket, /*adapted=*/true));
      ASSIGN_OR_RETURN(bucket.base, graphs->CaptureOne(caches, bucket, /*adapted=*/false));
    }
  }
  return graphs;
}

StepGraphs::StepGraphs(const GpuShard& shard, StepStager& stager, int32_t spare_block,
                       GraphLimits limits)
    : shard_(shard),
      stager_(stager),
      spare_block_(spare_block),
      // A tile of attention has 64 queries, which are heads of one group.
      run_rows_(shard.decoder.head_shape().group > 2 ? 16 : 32) {
  const int32_t decodes = std::min(limits.decodes, limits.rows);
  for (int32_t rows = 1; rows < decodes; rows = NextDecodeRows(rows)) {
    decode_buckets_.push_back({.rows = rows, .single_runs = rows});
  }
  decode_buckets_.push_back({.rows = decodes, .single_runs = decodes});

  const auto add_mixed = [&](int32_t rows) {
    // Each chunk may end in a run that is not full, and so may the padding.
    const int32_t ends = std::max(4, rows / 32);
    mixed_buckets_.push_back({.rows = rows,
                              .single_runs = std::min(decodes, rows),
                              .long_runs = static_cast<int32_t>(CeilDiv(rows, run_rows_)) + ends});
  };
  const int32_t mixed_rows = std::min(kMaxMixedRows, limits.rows);
  for (int32_t rows = kLeastMixedRows; rows < mixed_rows; rows = NextMixedRows(rows)) {
    add_mixed(rows);
  }
  add_mixed(mixed_rows);

  const Gpu& gpu = shard.gpu;
  const int64_t runs = std::max(decodes, mixed_buckets_.back().runs());
  room_ = stager.NewRoom(std::max(decodes, mixed_rows), runs,
                         runs * std::ssize(shard.sites.sites()), kMaxBlocks);
  logits_ = gpu.Empty({decodes, shard.sites.modules().modules.at(kHeadModule).outputs}, at::kFloat);
  hidden_ = gpu.Empty({mixed_rows, shard.decoder.hidden()}, shard.kernels.dtype());
  experts_touched_ = gpu.Empty({}, at::kFloat).zero_();
}

std::optional<StepGraphs::Staged> StepGraphs::Stage(const StepPlan& plan,
                                                    const StepAdapters& adapters,
                                                    const StepTables& tables) {
  const Bucket* const bucket = BucketFor(plan);
  const auto fits = [&](const Adapter* adapter) { return FitsGraphs(*adapter, logits_.size(1)); };
  if (bucket == nullptr || std::ssize(adapters.distinct) > bucket->runs() ||
      !std::ranges::all_of(adapters.distinct, fits)) {
    return std::nullopt;
  }
  const StepPlan padded = Pad(plan, *bucket);
  const std::optional<RowRuns> runs = FillRuns(padded, *bucket);
  if (!runs) return std::nullopt;

  const bool adapted = !adapters.distinct.empty();
  std::vector<int32_t> row_adapters = adapters.of_rows;
  row_adapters.resize(adapted ? bucket->rows : 0, -1);
  const std::vector<const LoraRecord*> entries = tables.Entries(adapted ? bucket->runs() : 0);
  return Staged{.graph = adapted ? *bucket->adapted : *bucket->base,
                .inputs = stager_.Stage({padded, *runs, row_adapters, entries}, room_),
                .logits = bucket->mixed() ? at::Tensor() : logits_,
                .hidden = bucket->mixed() ? hidden_ : at::Tensor(),
                .experts_touched = experts_touched_};
}

const StepGraphs::Bucket* StepGraphs::BucketFor(const StepPlan& plan) const {
  const size_t rows = plan.tokens.size();
  const bool decodes = rows == plan.sequences.size() && rows == plan.head_rows.size();
  if (std::ssize(plan.block_tables) >= kMaxBlocks || (!decodes && HasLongContext(plan))) {
    return nullptr;
  }
  const std::vector<Bucket>& buckets = decodes ? decode_buckets_ : mixed_buckets_;
  const auto found = std::ranges::lower_bound(buckets, std::ssize(plan.tokens), {}, &Bucket::rows);
  return found == buckets.end() ? nullptr : &*found;
}

// The padding is sequences of token 0 that all start in the spare block. They write the same values
// there, and like any rows they are attended to, so nothing in them is left undefined.
StepPlan StepGraphs::Pad(const StepPlan& plan, const Bucket& bucket) const {
  StepPlan padded{plan.tokens, plan.positions, plan.sequences, plan.block_tables};
  const int32_t length = bucket.mixed() ? kKvBlockTokens : 1;
  const auto first_block = static_cast<int32_t>(plan.block_tables.size());
  for (auto row = static_cast<int32_t>(plan.tokens.size()); row < bucket.rows; row += length) {
    const int32_t count = std::min(length, bucket.rows - row);
    padded.sequences.push_back({row, count, first_block});
    for (int32_t position = 0; position < count; ++position) padded.positions.push_back(position);
  }
  padded.tokens.resize(bucket.rows);
  padded.block_tables.push_back(spare_block_);
  return padded;
}

std::optional<RowRuns> StepGraphs::FillRuns(const StepPlan& padded, const Bucket& bucket) const {
  RowRuns runs(padded, run_rows_);
  if (std::ssize(runs.singles) > bucket.single_runs || std::ssize(runs.longer) > bucket.long_runs) {
    return std::nullopt;
  }
  // Late runs see the most keys, so they start first.
  std::ranges::stable_sort(runs.longer, std::greater(), [&](const cuda::RowRun& run) {
    return padded.positions[run.first_row];
  });
  // The kernels end at once on an empty run.
  runs.singles.resize(bucket.single_runs);
  runs.longer.resize(bucket.long_runs);
  runs.longest = bucket.mixed() ? run_rows_ : 1;
  return runs;
}

absl::StatusOr<std::unique_ptr<Gpu::Graph>> StepGraphs::CaptureOne(std::span<const KvCache> caches,
                                                                   const Bucket& bucket,
                                                                   bool adapted) {
  const StepPlan padding = Pad({}, bucket);
  const std::optional<RowRuns> runs = FillRuns(padding, bucket);
  if (!runs) return absl::InternalError("a graph has no room for its own padding");
  std::vector<DeviceTable> tables(adapted ? shard_.sites.sites().size() : 0);
  const std::vector<int32_t> row_adapters(adapted ? bucket.rows : 0, -1);
  const std::vector<const LoraRecord*> entries(tables.size() * bucket.runs());
  const StagedStep staged = stager_.Stage({padding, *runs, row_adapters, entries}, room_);
  for (size_t site = 0; site < tables.size(); ++site) {
    const auto* const all = static_cast<const LoraRecord**>(staged.table_entries.data_ptr());
    tables[site] = {all + site * bucket.runs(), kMaxRank};
  }

  absl::Status status;
  const auto run = [&] {
    const CudaKernels::PlanScope plan_scope(shard_.kernels, staged.plan);
    // Its own, so that a graph's memory is never a step's that runs without one.
    Scratch scratch(shard_.kernels.activations());
    ExpertUse expert_use;
    const Pass pass{.kernels = shard_.kernels,
                    .scratch = scratch,
                    .expert_use = &expert_use,
                    .long_runs = bucket.mixed(),
                    .device_tables = tables,
                    .indices = staged.row_adapters};
    const Decoder& decoder = shard_.decoder;
    const Range rows{0, bucket.rows};
    status = bucket.mixed()
                 ? decoder.ThroughLastAttention(pass, padding, staged.tokens, staged.angles, caches,
                                                Rows(hidden_, rows))
                 : decoder.RunAllRows(pass, padding, staged.tokens, staged.angles, caches,
                                      Rows(logits_, rows));
    if (const at::Tensor mean = expert_use.Mean(); mean.defined()) experts_touched_.copy_(mean);
  };
  // Libraries set themselves up at the first call with a shape, which a capture does not allow.
  run();
  RETURN_IF_ERROR(status);
  std::unique_ptr<Gpu::Graph> graph = shard_.gpu.Capture(run);
  RETURN_IF_ERROR(status);
  return graph;
}

}  // namespace loraplex
