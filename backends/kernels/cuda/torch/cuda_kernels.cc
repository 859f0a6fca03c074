// All of CudaKernels but what reads weights and adapters.

#include "backends/kernels/cuda/torch/cuda_kernels.h"

#include "ATen/ops/from_blob.h"
#include "backends/kernels/cuda/attention.h"
#include "backends/kernels/cuda/rowwise.h"
#include "backends/kernels/cuda/torch/arguments.h"
#include "backends/kernels/cuda/torch/device_samples.h"
#include "backends/kernels/lora_packing.h"

namespace loraplex {
namespace {

// Returns the bytes that a block has for one head of its keys or values.
int64_t HeadBytes(const HeadShape& shape, at::ScalarType kv_dtype) {
  return kKvBlockTokens * shape.head_dim * static_cast<int64_t>(c10::elementSize(kv_dtype));
}

cuda::PagedKv KvOf(const KvCache& cache, at::ScalarType kv_dtype, const DevicePlan& plan) {
  TORCH_CHECK(cache.group < plan.first_blocks.size(0), "The plan has no table for cache group ",
              cache.group);
  return {
      .shape = cache.shape,
      .blocks = cache.blocks.data_ptr(),
      .positions = DataOf<int32_t>(plan.positions),
      .first_blocks = DataOf<int32_t>(plan.first_blocks) + cache.group * plan.first_blocks.size(1),
      .block_tables = DataOf<int32_t>(plan.block_tables),
      .float8 = kv_dtype == at::kFloat8_e4m3fn,
      .block_heads =
          static_cast<int32_t>(cache.blocks.stride(0) / HeadBytes(cache.shape, kv_dtype))};
}

}  // namespace

CudaKernels::CudaKernels(Gpu& gpu, at::ScalarType dtype, bool side_stream, bool float8_kv)
    : gpu_(gpu),
      dtype_(dtype),
      side_stream_(side_stream),
      kv_dtype_(float8_kv ? at::kFloat8_e4m3fn : dtype),
      counters_(gpu.Empty({cuda::kCounters}, at::kInt).zero_()) {}

std::unique_ptr<Weight> CudaKernels::PackWeight(std::span<const Matrix> matrices, int64_t parts) {
  return std::make_unique<CudaWeight>(matrices, parts, dtype_, std::bind_front(&Gpu::Empty, &gpu_));
}

std::unique_ptr<Weight> CudaKernels::PackAdapterWeight(const at::Tensor& matrix) const {
  const Matrix plain{matrix};
  return std::make_unique<CudaWeight>(std::span(&plain, 1), 1, dtype_,
                                      std::bind_front(&Gpu::Pinned, &gpu_));
}

at::Tensor CudaKernels::PackAdapterTensor(const at::Tensor& tensor) const {
  return gpu_.Pinned(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
}

PackedLora CudaKernels::PackLora(std::span<const LoraMatrices> modules) const {
  return PackLoraAs(
      {.allocate = [&](int64_t bytes) { return gpu_.Pinned({bytes}, at::kByte); },
       .b_bytes = [](const at::Tensor& b) { return static_cast<int64_t>(b.nbytes()); },
       .write_b = [&](const at::Tensor& b,
                      void* to) { at::from_blob(to, b.sizes(), dtype_).copy_(b); }},
      modules);
}

int64_t CudaKernels::KvBlockBytes(const HeadShape& shape) const {
  return cuda::CachedHeads(shape) * HeadBytes(shape, kv_dtype_);
}

at::Tensor CudaKernels::NewCacheStore(int64_t blocks, int64_t block_bytes) const {
  return gpu_.Empty({blocks, block_bytes}, at::kByte);
}

void CudaKernels::RmsNorm(const at::Tensor& x, const at::Tensor& weight, float epsilon,
                          const at::Tensor& out) {
  Launch(gpu_, cuda::RmsNorm,
         {.rows = Size(x, 0),
          .runs = Size(x, 1) / Size(weight, 0),
          .width = Size(weight, 0),
          .x = RowsOf(x),
          .norm = {DataOf<float>(weight), epsilon, RowsOf(out)}});
}

void CudaKernels::SumSquares(const at::Tensor& x, const at::Tensor& out) {
  Launch(gpu_, cuda::SumSquares,
         {.rows = Size(x, 0),
          .width = Size(x, 1),
          .x = RowsOf(x),
          .out = DataOf<float>(out),
          .out_stride = out.stride(0)});
}

void CudaKernels::RmsNormOfShare(const at::Tensor& x, const at::Tensor& squares,
                                 int64_t whole_width, const at::Tensor& weight, float epsilon) {
  Launch(gpu_, cuda::RmsNormOfShare,
         {.rows = Size(x, 0),
          .width = Size(x, 1),
          .whole_width = static_cast<int32_t>(whole_width),
          .x = RowsOf(x),
          .squares = DataOf<float>(squares),
          .ranks = Size(squares, 0),
          .rank_stride = squares.stride(0),
          .row_stride = squares.stride(1),
          .norm = {DataOf<float>(weight), epsilon, RowsOf(x)}});
}

void CudaKernels::SoftCap(const at::Tensor& logits, float cap) {
  Launch(gpu_, cuda::SoftCap,
         {.rows = Size(logits, 0), .width = Size(logits, 1), .logits = RowsOf(logits), .cap = cap});
}

void CudaKernels::Gate(const at::Tensor& gates, Activation activation, const at::Tensor& x) {
  Launch(gpu_, cuda::Gate,
         {.rows = Size(x, 0),
          .width = Size(x, 1),
          .gates = RowsOf(gates),
          .activation = activation,
          .x = RowsOf(x)});
}

void CudaKernels::RotateAndStore(const at::Tensor& qkv, const at::Tensor& bias,
                                 const Rotation& rotation, const StepPlan& plan,
                                 const KvCache& cache) {
  const DevicePlan staged = Staged(plan);
  const auto& [angles, query_scales] = rotation;
  const bool stores = qkv.size(1) > cache.shape.heads * cache.shape.head_dim;
  Launch(gpu_, cuda::RotateAndStore,
         {.kv = KvOf(cache, kv_dtype_, staged),
          .rows = Size(qkv, 0),
          .qkv = RowsOf(qkv),
          .bias = DataOf<float>(bias),
          .angles = DataOf<float>(angles),
          .angles_stride = angles.stride(0),
          .pairs = Size(angles, 1) / 2,
          .query_scales = DataOf<float>(query_scales),
          .query_scales_stride = query_scales.defined() ? query_scales.stride(0) : 0,
          .stored_heads = stores ? cuda::CachedHeads(cache.shape) : 0});
}

void CudaKernels::Attend(const at::Tensor& qkv, const StepPlan& plan, const KvCache& cache,
                         const ScoreRule& rule, const at::Tensor& sinks, const at::Tensor& out) {
  const DevicePlan staged = Staged(plan);
  const auto attend = [&](int32_t first_run, int32_t count, int32_t longest) {
    if (count == 0) return;
    cuda::AttendArgs args{
        .kv = KvOf(cache, kv_dtype_, staged),
        .runs = staged.runs.defined() ? DataOf<cuda::RowRun>(staged.runs) + first_run : nullptr,
        .num_runs = count,
        .longest_run = longest,
        .qkv = RowsOf(qkv),
        .window = static_cast<int32_t>(std::min<int64_t>(rule.window, INT32_MAX)),
        .scale = rule.scale,
        .out = RowsOf(out),
        .counters = DataOf<int32_t>(counters_),
        .softcap = rule.softcap,
        .sinks = DataOf<float>(sinks)};
    Held held;
    args.scratch = NewScratch(cuda::ScratchBytes(args), held);
    Launch(gpu_, cuda::Attend, args);
  };
  attend(0, staged.single_runs, 1);
  attend(staged.single_runs, staged.long_runs, staged.longest_run);
}

void CudaKernels::Route(const at::Tensor& logits, const RouteRule& rule,
                        const RouteVectors& vectors, const at::Tensor& experts,
                        const at::Tensor& weights) {
  Launch(gpu_, cuda::Route,
         {.rows = Size(logits, 0),
          .num_experts = Size(logits, 1),
          .top_k = Size(experts, 1),
          .rule = rule,
          .logits = DataOf<float>(logits),
          .logits_stride = logits.stride(0),
          .experts = DataOf<int32_t>(experts),
          .experts_stride = experts.stride(0),
          .weights = DataOf<float>(weights),
          .weights_stride = weights.stride(0),
          .choice_bias = DataOf<float>(vectors.choice_bias),
          .scales = DataOf<float>(vectors.scales)});
}

void CudaKernels::SumPairs(const at::Tensor& pairs, bool accumulate, const at::Tensor& out) {
  if (out.numel() == 0) return;
  Launch(gpu_, cuda::SumPairs,
         {.tokens = Size(out, 0),
          .slots = Size(pairs, 0) / Size(out, 0),
          .width = Size(out, 1),
          .pairs = RowsOf(pairs),
          .accumulate = accumulate,
          .out = RowsOf(out)});
}

std::vector<HeadResult> CudaKernels::Sample(const at::Tensor& logits, std::span<const HeadRow> rows,
                                            const StepPlan& plan, const at::Tensor& tokens) {
  DeviceSamples samples(gpu_, rows, plan, gpu_.Upload<int32_t>(plan.positions), tokens);
  samples.Sample(0, logits);
  const auto read = samples.Download();
  gpu_.Record()->Wait();
  return read();
}

void* CudaKernels::NewScratch(int64_t bytes, Held& held) const {
  return bytes == 0 ? nullptr : held.emplace_back(gpu_.Empty({bytes}, at::kByte)).data_ptr();
}

DevicePlan CudaKernels::Staged(const StepPlan& plan) {
  if (plans_.empty()) return {gpu_, plan};
  return plans_.try_emplace(&plan, gpu_, plan).first->second;
}

}  // namespace loraplex
