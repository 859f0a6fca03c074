#ifndef LORAPLEX_BACKENDS_GPU_STEP_GRAPHS_H_
#define LORAPLEX_BACKENDS_GPU_STEP_GRAPHS_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backends/gpu/gpu_group.h"
#include "backends/gpu/step_stager.h"
#include "backends/gpu/step_tables.h"
#include "backends/kernels/cuda/torch/cuda_kernels.h"

namespace loraplex {

// What one rank's steps run on. All of it outlives them.
struct GpuShard {
  Gpu& gpu;
  GpuGroup& group;
  CudaKernels& kernels;
  const Decoder& decoder;
  const AdapterSites& sites;
};

// The most that a step which replays a graph may have.
struct GraphLimits {
  // Sequences with one row. If it is 0, there are no graphs.
  int32_t decodes = 0;
  int32_t rows = 0;
};

// The graphs of a rank's steps. A decode graph is for a step in which every sequence has one row,
// and runs from the tokens to the logits. A mixed graph is for a step with prompt chunks, and ends
// after the last attention, from where on only the head rows matter.
//
// Each kind has two graphs for each of a few numbers of rows, with and without adapters, and a step
// is padded to the next. They read all that changes from a room of their own. Those with adapters
// run LoRA at every site, through a table, so no adapter needs a new capture.
class StepGraphs {
 public:
  // The LoRA scratch of a graph has room for this rank, summed over a mix.
  static constexpr int32_t kMaxRank = 4096;
  // A longer step takes the device more time than the host needs to queue it.
  static constexpr int32_t kMaxMixedRows = 1024;

  // A step whose inputs are on their way to a graph. Its tensors have padding after its rows, and
  // hold until the next step is staged.
  struct Staged {
    Gpu::Graph& graph;
    StagedStep inputs;
    // A decode graph leaves the first, and a mixed one the second. The other is undefined.
    at::Tensor logits;
    at::Tensor hidden;
    // It is ExpertUse::Mean of the graph's layers, and counts the padding's experts too.
    at::Tensor experts_touched;
  };

  // Captures them all. Every rank calls it. Padding rows use the caches' last block. `stager` must
  // outlive the graphs.
  static absl::StatusOr<std::unique_ptr<StepGraphs>> Capture(const GpuShard& shard,
                                                             StepStager& stager,
                                                             std::span<const KvCache> caches,
                                                             GraphLimits limits);

  // Stages the step, unless no graph can run it. That depends on nothing in which ranks differ.
  std::optional<Staged> Stage(const StepPlan& plan, const StepAdapters& adapters,
                              const StepTables& tables);

 private:
  struct Bucket {
    bool mixed() const { return long_runs > 0; }
    // It bounds the adapters of a step, and is the width of their table.
    int32_t runs() const { return single_runs + long_runs; }

    int32_t rows = 0;
    // The grids of attention's two launches are for so many runs of one row, and of several.
    int32_t single_runs = 0;
    int32_t long_runs = 0;
    std::unique_ptr<Gpu::Graph> base;
    std::unique_ptr<Gpu::Graph> adapted;
  };

  StepGraphs(const GpuShard& shard, StepStager& stager, int32_t spare_block, GraphLimits limits);

  const Bucket* BucketFor(const StepPlan& plan) const;
  StepPlan Pad(const StepPlan& plan, const Bucket& bucket) const;
  // It gives nothing if the padded plan has more runs than the bucket.
  std::optional<RowRuns> FillRuns(const StepPlan& padded, const Bucket& bucket) const;
  absl::StatusOr<std::unique_ptr<Gpu::Graph>> CaptureOne(std::span<const KvCache> caches,
                                                         const Bucket& bucket, bool adapted);

  const GpuShard shard_;
  StepStager& stager_;
  const int32_t spare_block_;
  // A mixed graph's chunks are cut into runs of at most this many rows.
  const int32_t run_rows_;
  at::Tensor room_;
  at::Tensor logits_;
  at::Tensor hidden_;
  at::Tensor experts_touched_;
  // Both are in the order of size.
  std::vector<Bucket> decode_buckets_;
  std::vector<Bucket> mixed_buckets_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_GPU_STEP_GRAPHS_H_
