#include "backends/gpu/gpu_runner.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "backends/kernels/cuda/sampling.h"
#include "backends/kernels/cuda/torch/arguments.h"
#include "backends/kernels/cuda/torch/device_samples.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

using EventRef = std::shared_ptr<const Gpu::Event>;

class GpuRunner final : public StepRunner {
 public:
  GpuRunner(const GpuShard& shard, GraphLimits limits)
      : shard_(shard),
        limits_(limits),
        scratch_(shard.kernels.activations()),
        adapters_(shard.gpu, shard.sites),
        stager_(shard.gpu, shard.decoder.rotary()) {}

  ~GpuRunner() override {
    if (shard_.group.rank() > 0) return;
    if (decodes_.steps > 0) {
      const double total_ms = decodes_.busy_ms + idle_ms_;
      spdlog::info(
          "{} steps replayed a graph, in {:.3f} ms each; the GPU waited for {:.2f}% of that",
          decodes_.steps, total_ms / decodes_.steps, 100 * idle_ms_ / total_ms);
    }
    if (mixed_.steps > 0) {
      spdlog::info("{} more with prompt chunks replayed one, in {:.3f} ms each", mixed_.steps,
                   mixed_.busy_ms / mixed_.steps);
    }
  }

  bool asynchronous() const override { return true; }

  absl::Status Prepare(std::span<const KvCache> caches, int64_t adapter_bytes) override {
    adapters_.Reserve(adapter_bytes);
    if (limits_.decodes > 0) {
      ASSIGN_OR_RETURN(graphs_, StepGraphs::Capture(shard_, stager_, caches, limits_));
    }
    shard_.gpu.Record()->Wait();
    return shard_.group.Health();
  }

  PendingCopies MoveAdapters(std::span<const AdapterHandle> off,
                             std::span<const NamedAdapter> on) override {
    return adapters_.Move(off, on);
  }

  absl::StatusOr<PendingStep> Start(const StepPlan& plan, std::span<const Adapter* const>,
                                    std::span<const KvCache> caches) override {
    ASSIGN_OR_RETURN(const std::vector<const Adapter*> copies, adapters_.Use(plan.segments));
    StepAdapters adapters(plan, copies);
    StepTables tables(shard_.gpu, adapters_, shard_.sites, adapters.distinct);
    const std::optional<StepGraphs::Staged> staged =
        graphs_ ? graphs_->Stage(plan, adapters, tables) : std::nullopt;
    const bool decode_graph = staged && staged->logits.defined();
    const Scratch::Scope scope(scratch_);
    ASSIGN_OR_RETURN(const Queued queued, staged ? Replay(plan, adapters, tables, *staged)
                                                 : Run(plan, adapters, tables, caches));

    sampled_ = queued.samples.tokens();
    auto read_heads = queued.samples.Download();
    at::Tensor touched;
    if (queued.experts_touched.defined()) touched = shard_.gpu.Download(queued.experts_touched);
    const EventRef end = shard_.gpu.Record();
    adapters_.KeepUntil(plan.segments, end);
    return
        [this, read_heads = std::move(read_heads), touched, begin = queued.begin, end, decode_graph,
         before = std::exchange(last_replay_end_,
                                decode_graph ? end : nullptr)]() -> absl::StatusOr<StepResult> {
          end->Wait();
          RETURN_IF_ERROR(shard_.group.Health());
          if (begin) {
            Replays& replays = decode_graph ? decodes_ : mixed_;
            ++replays.steps;
            replays.busy_ms += end->MillisecondsSince(*begin);
            if (decode_graph && before) idle_ms_ += begin->MillisecondsSince(*before);
          }
          return StepResult{read_heads(), touched.defined() ? *touched.const_data_ptr<float>() : 0};
        };
  }

 private:
  struct Queued {
    DeviceSamples samples;
    at::Tensor experts_touched;
    // Just before the graph, if there is one.
    EventRef begin;
  };

  struct Replays {
    int64_t steps = 0;
    double busy_ms = 0;
  };

  // Whatever can wait comes after the graph's launch, while the device is busy.
  absl::StatusOr<Queued> Replay(const StepPlan& plan, StepAdapters& adapters, StepTables& tables,
                                const StepGraphs::Staged& staged) {
    ResolveStandIns(plan, staged.inputs.tokens);
    EventRef begin = shard_.gpu.Record();
    RETURN_IF_ERROR(shard_.group.Together([&] { staged.graph.Replay(); }));
    Queued queued{NewSamples(plan, staged.inputs), staged.experts_touched, std::move(begin)};
    if (staged.logits.defined()) {
      queued.samples.Sample(0, Rows(staged.logits, {0, std::ssize(plan.tokens)}));
    } else {
      const Pass pass = NewPass(plan, adapters, tables, staged.inputs);
      RETURN_IF_ERROR(SampleHeadRows(pass, plan, staged.hidden, queued.samples));
    }
    return queued;
  }

  absl::StatusOr<Queued> Run(const StepPlan& plan, StepAdapters& adapters, StepTables& tables,
                             std::span<const KvCache> caches) {
    const size_t adapted_rows = adapters.distinct.empty() ? 0 : plan.tokens.size();
    const StagedStep staged =
        stager_.Stage({plan, RowRuns(plan), std::span(adapters.of_rows).first(adapted_rows),
                       tables.Entries(adapters.distinct.size())});
    const CudaKernels::PlanScope plan_scope(shard_.kernels, staged.plan);
    ResolveStandIns(plan, staged.tokens);
    ExpertUse expert_use;
    Pass pass = NewPass(plan, adapters, tables, staged);
    pass.expert_use = &expert_use;

    const at::Tensor hidden = scratch_.Take({std::ssize(plan.tokens), shard_.decoder.hidden()});
    RETURN_IF_ERROR(shard_.decoder.ThroughLastAttention(pass, plan, staged.tokens, staged.angles,
                                                        caches, hidden));
    Queued queued{NewSamples(plan, staged)};
    RETURN_IF_ERROR(SampleHeadRows(pass, plan, hidden, queued.samples));
    queued.experts_touched = expert_use.Mean();
    return queued;
  }

  Pass NewPass(const StepPlan& plan, StepAdapters& adapters, StepTables& tables,
               const StagedStep& staged) {
    Pass pass{.kernels = shard_.kernels,
              .scratch = scratch_,
              .adapters = adapters.distinct,
              .long_runs = plan.tokens.size() > plan.sequences.size(),
              .device_tables = tables.Over(staged.table_entries)};
    if (!adapters.distinct.empty()) {
      pass.AssignAdapters(std::move(adapters.of_rows), staged.row_adapters);
    }
    return pass;
  }

  DeviceSamples NewSamples(const StepPlan& plan, const StagedStep& staged) const {
    return {shard_.gpu, plan.head_rows, plan, staged.plan.positions, staged.tokens};
  }

  absl::Status SampleHeadRows(const Pass& pass, const StepPlan& plan, const at::Tensor& hidden,
                              DeviceSamples& samples) const {
    return shard_.decoder.RunHeadRows(pass, plan, hidden,
                                      std::bind_front(&DeviceSamples::Sample, &samples));
  }

  void ResolveStandIns(const StepPlan& plan, const at::Tensor& tokens) {
    if (std::ranges::none_of(plan.tokens, [](int32_t token) { return token < 0; })) return;
    Launch(shard_.gpu, cuda::ResolveStandIns,
           {.count = static_cast<int32_t>(plan.tokens.size()),
            .tokens = DataOf<int32_t>(tokens),
            .sampled = DataOf<int32_t>(sampled_),
            .out = DataOf<int32_t>(tokens)});
  }

  const GpuShard shard_;
  const GraphLimits limits_;
  Scratch scratch_;
  DeviceAdapters adapters_;
  StepStager stager_;
  std::unique_ptr<StepGraphs> graphs_;
  // By the last step, for the next one's stand-ins.
  at::Tensor sampled_;
  // Null if the last step ran without a decode graph.
  EventRef last_replay_end_;

  // Written by the pending steps, which are called in turn. The idle time lies between two decode
  // graphs and includes the second one's uploads.
  Replays decodes_;
  Replays mixed_;
  double idle_ms_ = 0;
};

}  // namespace

std::unique_ptr<StepRunner> NewGpuRunner(const GpuShard& shard, GraphLimits limits) {
  return std::make_unique<GpuRunner>(shard, limits);
}

}  // namespace loraplex
