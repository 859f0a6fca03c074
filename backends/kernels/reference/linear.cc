// The reference kernels that read weights and adapters, and Gate, which shares their activations.

#include "ATen/ops/linear.h"

#include <cmath>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"
#include "ATen/ops/zeros.h"
#include "backends/kernels/lora_packing.h"
#include "backends/kernels/reference/reference_kernels.h"

namespace loraplex {
namespace {

class PlainWeight final : public Weight {
 public:
  PlainWeight(std::span<const Matrix> matrices, int64_t parts, at::Device device)
      : Weight(matrices, parts), matrices_(matrices.begin(), matrices.end()) {
    for (Matrix& matrix : matrices_) {
      for (at::Tensor* tensor :
           {&matrix.values, &matrix.scales, &matrix.zeros, &matrix.groups, &matrix.input.smooth}) {
        if (!tensor->defined()) continue;
        *tensor = tensor->to(device);
        bytes_ += tensor->nbytes();
      }
    }
  }

  int64_t bytes() const override { return bytes_; }

  static const Matrix& At(const Weight& weight, int64_t matrix) {
    return static_cast<const PlainWeight&>(weight).matrices_[matrix];
  }

 private:
  std::vector<Matrix> matrices_;
  int64_t bytes_ = 0;
};

// Views a record's data, which has the dtype and device of `like`.
at::Tensor View(const void* data, at::IntArrayRef sizes, const at::Tensor& like) {
  return at::from_blob(const_cast<void*>(data), sizes, like.options());
}

// Fills in the input's codes and scales.
void QuantizeRows(const InputQuantization& form, LinearInput& input) {
  at::Tensor x = input.x.to(at::kFloat);
  if (form.smooth.defined()) x = x.mul(form.smooth);
  const at::Tensor peaks = x.abs().amax(1);
  // A tensor, because CUDA divides by a number through its rounded reciprocal.
  const at::Tensor largest_code = peaks.new_full({}, 127);
  const at::Tensor scales = form.static_scale > 0
                                ? peaks.new_full(peaks.sizes(), form.static_scale)
                                : peaks.div(largest_code).clamp_min(kLeastInt8Scale);
  input.codes =
      x.div(scales.unsqueeze(1)).round().add(form.static_zero).clamp(-128, 127).to(at::kChar);
  input.scales = scales.masked_fill(peaks.isfinite().logical_not(), NAN);
}

// x W^T, as float32.
at::Tensor Multiply(LinearInput input, const Matrix& matrix) {
  if (!matrix.quantized()) return at::linear(input.x, matrix.values).to(at::kFloat);
  if (!matrix.input.enabled) return at::linear(input.x.to(at::kFloat), Dequantize(matrix));
  if (!input.codes.defined()) QuantizeRows(matrix.input, input);
  // Doubles hold these integers exactly.
  const at::Tensor sums = at::linear(input.codes.to(at::kDouble).sub(matrix.input.static_zero),
                                     matrix.values.to(at::kDouble));
  return sums.to(at::kFloat).mul(input.scales.unsqueeze(1).mul(matrix.scales.to(at::kFloat).t()));
}

at::Tensor RowsWhere(const at::Tensor& mask) { return mask.nonzero().squeeze(1); }

// Calls visit(record, rows) for each adapter's record of `matrix`, in either form.
template <typename Visit>
void ForEachRecord(const Adapters& adapters, int64_t matrix, at::Device device,
                   const Visit& visit) {
  const auto visit_mix = [&](int64_t adapter, const auto& find_rows) {
    if (adapters.table[adapter] == nullptr) return;
    const at::Tensor rows = find_rows();
    for (const LoraRecord* record = &adapters.table[adapter][matrix]; record;
         record = record->next) {
      visit(*record, rows);
    }
  };
  if (adapters.table.empty()) return;
  if (adapters.indices.defined()) {
    for (int64_t adapter = 0; adapter < std::ssize(adapters.table); ++adapter) {
      visit_mix(adapter, [&] { return RowsWhere(adapters.indices.eq(adapter)); });
    }
    return;
  }
  for (const RowSegment& segment : adapters.segments) {
    visit_mix(segment.adapter, [&] {
      return at::arange(segment.first_row, segment.first_row + segment.num_rows,
                        at::TensorOptions(device).dtype(at::kLong));
    });
  }
}

// Applies a record to some rows of y. shrink() gives their x A^T, and `like` has B's dtype.
template <typename Shrink>
void Change(const LoraRecord& record, const at::Tensor& like, const at::Tensor& rows,
            const Shrink& shrink, at::Tensor& y) {
  at::Tensor changed = y.index_select(0, rows);
  if (record.rank > 0) {
    const at::Tensor b = View(record.b, {y.size(1), record.rank}, like).to(at::kFloat);
    changed.add_(at::linear(shrink().mul(record.strength * record.scale), b));
  }
  if (record.gain != nullptr) changed.mul_(View(record.gain, {y.size(1)}, y));
  if (record.offset != nullptr) changed.add_(View(record.offset, {y.size(1)}, y), record.strength);
  y.index_copy_(0, rows, changed);
}

// x W^T + LoRA + bias for all parts of one expert, as float32.
at::Tensor Project(const LinearInput& input, const Weight& weight, int64_t expert,
                   const Adapters& adapters, const at::Tensor& bias) {
  const at::Tensor& x = input.x;
  std::vector<at::Tensor> parts;
  for (int64_t part = 0; part < weight.parts(); ++part) {
    const int64_t index = expert * weight.parts() + part;
    at::Tensor y = Multiply(input, PlainWeight::At(weight, index));
    ForEachRecord(adapters, index, x.device(), [&](const LoraRecord& record, const auto& rows) {
      const auto shrink = [&] {
        const at::Tensor a = View(record.a, {record.rank, x.size(1)}, x).to(at::kFloat);
        return at::linear(x.index_select(0, rows).to(at::kFloat), a);
      };
      Change(record, x, rows, shrink, y);
    });
    parts.push_back(y);
  }
  at::Tensor all = at::cat(parts, 1);
  if (bias.defined()) all.add_(bias.view({weight.shape().experts, all.size(1)})[expert]);
  return all;
}

at::Tensor ProjectPairs(const LinearInput& input, const Weight& weight, const Adapters& adapters,
                        const at::Tensor& bias) {
  const at::Tensor experts = input.experts.flatten();
  int64_t width = 0;
  for (const int64_t outputs : weight.shape().part_outputs) width += outputs;
  at::Tensor y = at::zeros({experts.numel(), width}, input.x.options().dtype(at::kFloat));
  for (int64_t expert = 0; expert < weight.shape().experts; ++expert) {
    const at::Tensor pairs = RowsWhere(experts.eq(input.first_expert + expert));
    if (pairs.numel() == 0) continue;
    const at::Tensor tokens = pairs.floor_divide(input.experts.size(1));
    const auto select = [&](const at::Tensor& rows) {
      return rows.defined() ? rows.index_select(0, rows.size(0) == y.size(0) ? pairs : tokens)
                            : rows;
    };
    const LinearInput own{
        .x = select(input.x), .codes = select(input.codes), .scales = select(input.scales)};
    Adapters of_pairs{.table = adapters.table};
    if (!adapters.table.empty()) of_pairs.indices = adapters.indices.index_select(0, tokens);
    y.index_copy_(0, pairs, Project(own, weight, expert, of_pairs, bias));
  }
  return y;
}

// What the float32 `gate` makes of the float32 `up`.
at::Tensor Gated(const at::Tensor& gate, Activation activation, const at::Tensor& up) {
  if (activation == Activation::kSigmoid) return gate.sigmoid().mul(up);
  if (activation == Activation::kSwiGlu) return at::silu(gate).mul(up);
  if (activation == Activation::kGeGlu) return at::gelu(gate, "tanh").mul(up);
  const at::Tensor g = gate.clamp_max(kClampedGluLimit);
  const at::Tensor u = up.clamp(-kClampedGluLimit, kClampedGluLimit);
  return g.mul(g.mul(kClampedGluSlope).sigmoid()).mul(u.add(1));
}

at::Tensor Activate(const at::Tensor& y, const Epilogue& epilogue) {
  if (epilogue.activation == Activation::kNone) return y;
  if (epilogue.activation == Activation::kSigmoid) return y.sigmoid();
  if (epilogue.gate.defined()) return Gated(epilogue.gate.to(at::kFloat), epilogue.activation, y);
  const std::vector<at::Tensor> halves = y.chunk(2, 1);
  return Gated(halves[0], epilogue.activation, halves[1]);
}

}  // namespace

std::unique_ptr<Weight> ReferenceKernels::PackWeight(std::span<const Matrix> matrices,
                                                     int64_t parts) {
  return std::make_unique<PlainWeight>(matrices, parts, options_.device());
}

std::unique_ptr<Weight> ReferenceKernels::PackAdapterWeight(const at::Tensor& matrix) const {
  const Matrix plain{matrix};
  return std::make_unique<PlainWeight>(std::span(&plain, 1), 1, options_.device());
}

PackedLora ReferenceKernels::PackLora(std::span<const LoraMatrices> modules) const {
  return PackLoraAs(
      {.allocate = [&](int64_t bytes) { return at::empty({bytes}, options_.dtype(at::kByte)); },
       .b_bytes = [](const at::Tensor& b) { return static_cast<int64_t>(b.nbytes()); },
       .write_b = [&](const at::Tensor& b,
                      void* to) { at::from_blob(to, b.sizes(), options_).copy_(b); }},
      modules);
}

void ReferenceKernels::Linear(const LinearInput& input, const Weight& weight,
                              const Adapters& adapters, const Epilogue& epilogue,
                              const at::Tensor& out) {
  at::Tensor y = input.experts.defined() ? ProjectPairs(input, weight, adapters, epilogue.bias)
                                         : Project(input, weight, 0, adapters, epilogue.bias);
  y = Activate(y, epilogue).mul(epilogue.scale);
  if (epilogue.row_scale.defined()) y.mul_(epilogue.row_scale.view({y.size(0), 1}));
  if (epilogue.residual.defined()) y.add_(epilogue.residual);
  out.copy_(y);
  if (epilogue.columns_done != nullptr) (*epilogue.columns_done)(0, out.size(1));
}

void ReferenceKernels::Gate(const at::Tensor& gates, Activation activation, const at::Tensor& x) {
  x.copy_(Gated(gates.to(at::kFloat), activation, x.to(at::kFloat)));
}

void ReferenceKernels::Quantize(const at::Tensor& x, const Weight& weight, const at::Tensor& codes,
                                const at::Tensor& scales) {
  LinearInput input{.x = x};
  QuantizeRows(PlainWeight::At(weight, 0).input, input);
  codes.copy_(input.codes);
  scales.copy_(input.scales);
}

void ReferenceKernels::Embed(const at::Tensor& tokens, const Weight& table, int64_t first_token,
                             const Adapters& adapters, float scale, const at::Tensor& out) {
  const Matrix& matrix = PlainWeight::At(table, 0);
  const int64_t count = matrix.values.size(0);
  const at::Tensor wanted = tokens.sub(first_token);
  const at::Tensor held = wanted.clamp(0, count - 1);
  at::Tensor y = Dequantize(SelectRows(matrix, held.to(at::kLong)));
  ForEachRecord(adapters, 0, y.device(), [&](const LoraRecord& record, const at::Tensor& rows) {
    const auto shrink = [&] {
      const at::Tensor a = View(record.a, {count, record.rank}, out);
      return a.index_select(0, held.index_select(0, rows)).to(at::kFloat);
    };
    Change(record, out, rows, shrink, y);
  });
  out.copy_(y.mul(scale).masked_fill(held.ne(wanted).unsqueeze(1), 0));
}

}  // namespace loraplex
