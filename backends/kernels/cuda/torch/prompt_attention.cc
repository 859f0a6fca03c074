#include "backends/kernels/cuda/torch/prompt_attention.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <utility>

#include "backends/kernels/cuda/attention_parts.h"
#include "backends/kernels/cuda/torch/arguments.h"
#include "backends/kernels/cuda/torch/attention_bands.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

// In units of rows: the keys before a square go in long pieces and then in pieces of one unit, and
// a slab of them is gathered at a time.
constexpr int32_t kLongPiece = 4;
constexpr int32_t kSlab = 16;
// A band's last slab has the most parts: that of the earlier slabs, its pieces, and the square.
static_assert(1 + (kSlab - 1) / kLongPiece + (kLongPiece - 1) + 1 <= cuda::kMostAttentionParts);

bool SuitsLibrary(const HeadShape& shape, at::ScalarType dtype) {
  const bool whole_groups = shape.first_in_group == 0 && shape.heads % shape.group == 0;
  return dtype != at::kFloat && (shape.head_dim == 64 || shape.head_dim == 128) &&
         (whole_groups || shape.kv_heads == 1);
}

// [2 (k, v), positions, kv_heads, head_dim]. A square may end a unit after its slab.
at::Tensor NewSlab(const Gpu& gpu, const HeadShape& shape, at::ScalarType dtype, int32_t unit) {
  return gpu.Empty({2, (kSlab + 1) * unit, shape.kv_heads, shape.head_dim}, dtype);
}

bool PlanShapes(Gpu& gpu, const HeadShape& shape, at::ScalarType dtype, int32_t unit) {
  const at::Tensor queries = gpu.Empty({2 * unit, shape.heads, shape.head_dim}, dtype).zero_();
  const at::Tensor slab = NewSlab(gpu, shape, dtype, unit).zero_();
  const auto attend = [&](int32_t rows, int32_t keys, bool causal) {
    gpu.Attend(queries.narrow(0, 0, rows), slab[0].narrow(0, 0, keys), slab[1].narrow(0, 0, keys),
               causal, /*scale=*/1);
  };
  try {
    attend(2 * unit, 2 * unit, /*causal=*/true);
    attend(unit, unit, /*causal=*/false);
    attend(unit, kLongPiece * unit, /*causal=*/false);
    return true;
  } catch (const c10::Error& error) {
    spdlog::warn("long prompts will be slower, since cuDNN's attention failed: {}",
                 error.what_without_backtrace());
    return false;
  }
}

bool ShapesArePlanned(Gpu& gpu, const HeadShape& shape, at::ScalarType dtype, int32_t unit) {
  // This lasts as long as the plans do, and so outlives any one set of kernels.
  thread_local std::map<std::array<int64_t, 5>, bool> planned;
  const std::array<int64_t, 5> key = {gpu.properties().index, static_cast<int64_t>(dtype),
                                      shape.heads, shape.kv_heads, shape.head_dim};
  if (!planned.contains(key)) planned[key] = PlanShapes(gpu, shape, dtype, unit);
  return planned[key];
}

cuda::AttentionPart PartOf(const Gpu::Attended& attended, int32_t first_row) {
  return {RowsOf(attended.values.flatten(1).slice(0, first_row)),
          DataOf<float>(attended.log_totals) + first_row, attended.log_totals.stride(0)};
}

// The work for the bands of one chunk.
struct Chunk {
  // A band's attention over some keys. Its rows start at `first_row`.
  struct Part {
    Gpu::Attended attended;
    int32_t first_row = 0;
  };

  int32_t origin() const { return bands.front().square; }
  int32_t end() const { return bands.back().position + bands.back().rows; }
  int32_t padded_end() const { return bands.back().square + 2 * unit; }
  int32_t RowOf(int32_t position) const { return first_row + position - bands.front().position; }

  // Returns the queries of all squares, from the origin on.
  at::Tensor PaddedQueries(const at::Tensor& qkv) const {
    const int64_t width = kv.shape.heads * kv.shape.head_dim;
    const int32_t lead = bands.front().position - origin(), rows = RowOf(end()) - first_row;
    const at::Tensor queries = gpu.Empty({padded_end() - origin(), width}, qkv.scalar_type());
    queries.narrow(0, 0, lead).zero_();
    queries.narrow(0, lead, rows).copy_(qkv.narrow(0, first_row, rows).narrow(1, 0, width));
    queries.slice(0, lead + rows).zero_();
    return queries.view({-1, kv.shape.heads, kv.shape.head_dim});
  }

  void Merge(std::span<const Part> parts, int32_t rows, const cuda::AttentionPart& out) const {
    cuda::MergePartsArgs args{.rows = rows,
                              .heads = static_cast<int32_t>(kv.shape.heads),
                              .head_dim = static_cast<int32_t>(kv.shape.head_dim),
                              .out = out};
    for (const Part& part : parts) {
      args.parts[args.num_parts++] = PartOf(part.attended, part.first_row);
    }
    Launch(gpu, cuda::MergeParts, args);
  }

  // Appends the band's parts over the slab that starts at position `first`.
  void AttendToSlab(const AttentionBand& band, const at::Tensor& queries, const at::Tensor& slab,
                    int32_t first, std::vector<Part>& parts) const {
    const auto attend = [&](int32_t query, int32_t rows, int32_t key, int32_t keys, bool causal) {
      const at::Tensor piece = slab.narrow(1, key - first, keys);
      parts.push_back(
          {gpu.Attend(queries.narrow(0, query - origin(), rows), piece[0], piece[1], causal, scale),
           band.position - query});
    };
    const int32_t slab_end = first + kSlab * unit, past_end = std::min(band.square, slab_end);
    for (int32_t key = first; key < past_end;) {
      const int32_t keys = past_end - key >= kLongPiece * unit ? kLongPiece * unit : unit;
      attend(band.position, unit, key, keys, /*causal=*/false);
      key += keys;
    }
    if (band.square < slab_end)
      attend(band.square, 2 * unit, band.square, 2 * unit, /*causal=*/true);
  }

  void Attend(const at::Tensor& qkv, const at::Tensor& out) const {
    const at::Tensor queries = PaddedQueries(qkv);
    const at::Tensor slab = NewSlab(gpu, kv.shape, qkv.scalar_type(), unit);
    // Between two slabs, a band has one part in float32, for all keys so far.
    std::vector<std::vector<Part>> parts(bands.size());
    for (int32_t first = 0; first <= bands.back().square; first += kSlab * unit) {
      Launch(gpu, cuda::GatherKv,
             {.kv = kv,
              .row = first_row,
              .first = first,
              .count = std::min(Size(slab, 1), padded_end() - first),
              .end = end(),
              .keys = RowsOf(slab[0].flatten(1)),
              .values = RowsOf(slab[1].flatten(1))});
      for (size_t i = 0; i < bands.size(); ++i) {
        const AttentionBand& band = bands[i];
        if (band.square < first) continue;
        AttendToSlab(band, queries, slab, first, parts[i]);
        if (band.square < first + kSlab * unit) {
          Merge(parts[i], band.rows, {RowsOf(out.slice(0, RowOf(band.position)))});
          parts[i].clear();
        } else {
          const Gpu::Attended so_far{
              gpu.Empty({unit, kv.shape.heads, kv.shape.head_dim}, at::kFloat),
              gpu.Empty({kv.shape.heads, unit}, at::kFloat)};
          Merge(parts[i], band.rows, PartOf(so_far, 0));
          parts[i] = {Part{so_far}};
        }
      }
    }
  }

  Gpu& gpu;
  const cuda::PagedKv& kv;
  float scale;
  int32_t unit;
  int32_t first_row;
  std::vector<AttentionBand> bands;
};

}  // namespace

void PromptAttention::AttendToLongChunks(const at::Tensor& qkv, const StepPlan& plan,
                                         const cuda::PagedKv& kv, float scale,
                                         const at::Tensor& out, DevicePlan& staged) {
  // A graph's runs are cut or padded, and its trial run must take the kernels that it will capture.
  if (staged.single_runs + staged.long_runs != std::ssize(plan.sequences)) return;
  const int32_t unit = gpu_.AttentionRows(kv.shape.heads);
  if (unit == 0 || 2 * qkv.size(0) <= unit || !SuitsLibrary(kv.shape, qkv.scalar_type()) ||
      !ShapesArePlanned(gpu_, kv.shape, qkv.scalar_type(), unit)) {
    return;
  }
  std::vector<cuda::RowRun> rest;
  bool took_rows = false;
  for (const SequenceRows& sequence : plan.sequences) {
    const Chunk chunk{gpu_,
                      kv,
                      scale,
                      unit,
                      sequence.first_row,
                      CutIntoBands(plan.positions[sequence.first_row], sequence.num_rows, unit)};
    int32_t first = sequence.first_row;
    if (!chunk.bands.empty()) {
      chunk.Attend(qkv, out);
      first = chunk.RowOf(chunk.end());
      took_rows = true;
    }
    const int32_t rows = sequence.first_row + sequence.num_rows - first;
    if (rows > 0) rest.push_back({first, rows});
  }
  if (took_rows) StageRuns(std::move(rest), staged);
}

void PromptAttention::StageRuns(std::vector<cuda::RowRun> runs, DevicePlan& staged) {
  const auto is_single = [](const cuda::RowRun& run) { return run.num_rows == 1; };
  staged.long_runs = static_cast<int32_t>(std::ranges::stable_partition(runs, is_single).size());
  staged.single_runs = static_cast<int32_t>(runs.size()) - staged.long_runs;
  if (runs.empty()) return;
  staged.longest_run = std::ranges::max(runs, {}, &cuda::RowRun::num_rows).num_rows;
  if (runs != runs_) {
    device_runs_ = gpu_.Upload<cuda::RowRun>(runs);
    runs_ = std::move(runs);
  }
  staged.runs = device_runs_;
}

}  // namespace loraplex
