// The methods of CudaKernels that read weights and adapters.

#include <algorithm>

#include "backends/kernels/cuda/torch/arguments.h"
#include "backends/kernels/cuda/torch/cuda_kernels.h"
#include "backends/kernels/cuda/torch/products.h"

namespace loraplex {

void CudaKernels::Linear(const LinearInput& input, const Weight& weight, const Adapters& adapters,
                         const Epilogue& epilogue, const at::Tensor& out) {
  if (const int32_t rows = Size(out, 0); rows > 0) {
    Held held;
    const int64_t tokens = input.experts.defined() ? input.experts.size(0) : rows;
    cuda::LinearArgs args{.weight = CudaWeight::Of(weight).raw(),
                          .rows = rows,
                          .x = RowsOf(input.x),
                          .pairs = SortedPairs(input, weight, rows, held),
                          .lora = LoraOf(adapters, weight, tokens, held),
                          .counters = DataOf<int32_t>(counters_),
                          .bias = DataOf<float>(epilogue.bias),
                          .activation = epilogue.activation,
                          .gate = RowsOf(epilogue.gate),
                          .row_scale = DataOf<float>(epilogue.row_scale),
                          .scale = epilogue.scale,
                          .residual = RowsOf(epilogue.residual),
                          .out = RowsOf(out),
                          .norm = Take(epilogue.norm)};
    args.lora.scratch = NewScratch(cuda::ScratchBytes(args), held);
    const bool adapted = args.lora.table != nullptr;
    // A large product leaves no room beside it, and would push x out of the cache.
    const bool forks = adapted && side_stream_ && !args.lora.long_runs;
    if (forks) gpu_.Order(Gpu::Stream::kMain, Gpu::Stream::kSide);
    if (adapted) {
      const Gpu::OnStream stream(gpu_, forks ? Gpu::Stream::kSide : Gpu::Stream::kMain);
      Launch(gpu_, cuda::Shrink, args);
      Launch(gpu_, cuda::Expand, args);
    }
    const bool out_is_read = epilogue.gate.defined() || epilogue.residual.defined();
    const BaseProduct product(gpu_, input, CudaWeight::Of(weight), args, pair_ends_,
                              out_is_read ? at::Tensor() : out);
    args.product = product.result();
    if (forks) gpu_.Order(Gpu::Stream::kSide, Gpu::Stream::kMain);
    Launch(gpu_, cuda::Finish, args);
  }
  if (epilogue.columns_done != nullptr) (*epilogue.columns_done)(0, out.size(1));
}

void CudaKernels::Quantize(const at::Tensor& x, const Weight& weight, const at::Tensor& codes,
                           const at::Tensor& scales) {
  QuantizeRows(gpu_, x, CudaWeight::Of(weight), codes, scales);
}

void CudaKernels::Embed(const at::Tensor& tokens, const Weight& table, int64_t first_token,
                        const Adapters& adapters, float scale, const at::Tensor& out) {
  Held held;
  cuda::EmbedArgs args{.table = CudaWeight::Of(table).raw(),
                       .rows = Size(out, 0),
                       .tokens = DataOf<int32_t>(tokens),
                       .first_token = static_cast<int32_t>(first_token),
                       .lora = LoraOf(adapters, table, out.size(0), held),
                       .scale = scale,
                       .out = RowsOf(out)};
  args.scratch = NewScratch(cuda::ScratchBytes(args), held);
  Launch(gpu_, cuda::Embed, args);
}

cuda::Pairs CudaKernels::SortedPairs(const LinearInput& input, const Weight& weight, int32_t rows,
                                     Held& held) {
  if (!input.experts.defined()) return {};
  const auto experts = static_cast<int32_t>(weight.shape().experts);
  if (!input.same_experts) {
    sorted_pairs_ = gpu_.Empty({cuda::SortedPairsBytes(rows, experts)}, at::kByte);
    pair_ends_ = gpu_.Empty({experts}, at::kInt);
  }
  const cuda::Pairs pairs{.experts = DataOf<int32_t>(held.emplace_back(input.experts.contiguous())),
                          .slots = Size(input.experts, 1),
                          .first_expert = static_cast<int32_t>(input.first_expert),
                          .input_by_token = input.x.size(0) != rows,
                          .sorted = sorted_pairs_.data_ptr(),
                          .ends = DataOf<int32_t>(pair_ends_)};
  if (!input.same_experts) {
    gpu_.Launch([=](void* stream) { Check(cuda::SortPairs(pairs, rows, experts, stream)); });
  }
  return pairs;
}

cuda::Lora CudaKernels::LoraOf(const Adapters& adapters, const Weight& weight, int64_t tokens,
                               Held& held) const {
  DeviceTable table = adapters.device_table;
  if (!adapters.table.empty()) {
    std::vector<const LoraRecord*> entries(adapters.table.size());
    for (size_t i = 0; i < entries.size(); ++i) {
      if (adapters.table[i] == nullptr) continue;
      const std::span records(adapters.table[i], weight.shape().experts * weight.parts());
      entries[i] = DataOf<LoraRecord>(held.emplace_back(UploadRecords(gpu_, records)));
      table.max_rank = std::max(table.max_rank, MaxRank(records));
    }
    table.entries =
        DataOf<const LoraRecord*>(held.emplace_back(gpu_.Upload<const LoraRecord*>(entries)));
  }
  if (table.entries == nullptr) return {};

  at::Tensor indices = adapters.indices;
  if (!indices.defined()) {
    std::vector<int32_t> of_rows(tokens, -1);
    for (const RowSegment& segment : adapters.segments) {
      std::fill_n(of_rows.begin() + segment.first_row, segment.num_rows, segment.adapter);
    }
    indices = held.emplace_back(gpu_.Upload<int32_t>(of_rows));
  }
  return {.table = table.entries,
          .indices = DataOf<int32_t>(indices),
          .long_runs = !adapters.segments.empty(),
          .max_rank = table.max_rank};
}

}  // namespace loraplex
