#include "backends/kernels/cpu/linear.h"

#include <algorithm>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/kernels/cpu/linear.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/kernels/cpu/panels-inl.h"
#include "backends/kernels/cpu/shrink-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace loraplex::cpu::HWY_NAMESPACE {

// The unit of work is a block of rows by a strip of columns. Strips are narrow so that even a small
// layer divides evenly among threads.
constexpr int64_t kStrip = 2 * kPanel;

struct Strip {
  int64_t part = 0;
  int64_t column = 0;  // Within the part.
  int64_t width = 0;
  int64_t merged_column = 0;  // Among all parts.
};

Strip FindStrip(std::span<const int64_t> part_outputs, int64_t index) {
  Strip strip;
  for (; index >= CeilDiv(part_outputs[strip.part], kStrip); ++strip.part) {
    index -= CeilDiv(part_outputs[strip.part], kStrip);
    strip.merged_column += part_outputs[strip.part];
  }
  strip.column = index * kStrip;
  strip.merged_column += strip.column;
  strip.width = std::min(kStrip, part_outputs[strip.part] - strip.column);
  return strip;
}

// sums[rows, kStrip] = sums * gain + factor * addend, for those of the two that are given.
void ScaleAndAdd(const float* gain, const float* addend, float factor, int64_t first, int64_t width,
                 int64_t rows, float* sums) {
  for (float* row = sums; row < sums + rows * kStrip; row += kStrip) {
    ForEachVector(width, [&](int64_t i, int64_t count) HWY_ATTR {
      Vector value = LoadFloats(row + i);
      if (gain) value = hn::Mul(value, LoadFloats(gain + first + i, count));
      if (addend) value = hn::MulAdd(Splat(factor), LoadFloats(addend + first + i, count), value);
      StoreFloats(value, row + i);
    });
  }
}

// Applies one record to sums[rows, kStrip]: adds t B^T, then its gain and offset.
template <typename T>
HWY_INLINE void Expand(const float* const* t, int64_t t_offset, int64_t rows,
                       const LoraRecord& record, const Strip& strip, float* sums) {
  if (record.rank > 0) {
    const T* b = static_cast<const T*>(record.b) + strip.column * record.rank;
    MultiplyPanels<T>({.x = t,
                       .x_offset = t_offset,
                       .rows = rows,
                       .depth = record.rank,
                       .w = b,
                       .panels = CeilDiv(strip.width, kPanel),
                       .panel_stride = record.rank * kPanel,
                       .upcoming = b + kStrip * record.rank,
                       .sums = sums,
                       .sums_stride = kStrip,
                       .accumulate = true});
  }
  if (record.gain || record.offset) {
    ScaleAndAdd(record.gain, record.offset, record.strength, strip.column, strip.width, rows, sums);
  }
}

// Queues the columns of B that the strip's expands are about to read.
template <typename T>
void QueueB(const LinearPlan& plan, const LinearPlan::Block& block, const Strip& strip,
            FetchQueue& queue) {
  for (int64_t index = block.first_run; index < block.end_run; ++index) {
    const LoraRecord& record = plan.runs()[index].records[strip.part];
    queue.Add(static_cast<const T*>(record.b) + strip.column * record.rank,
              kStrip * record.rank * sizeof(T));
  }
}

// Queues share `share` of `shares` of the block's A for the next operation. An adapter's A lie in
// the order of their use, and no operation of a block has over twice as many as the one before.
// Shares go to threads as runs do, so most of it arrives on the core that will shrink with it.
template <typename T>
void QueueNextA(const LinearPlan& plan, const LinearPlan::Block& block, const PackedWeight& weight,
                int64_t share, int64_t shares, FetchQueue& queue) {
  const int64_t parts = std::ssize(weight.part_outputs);
  const int64_t runs = block.end_run - block.first_run;
  // In units of which a run has `shares`.
  for (int64_t at = share * runs, end = at + runs; at < end;) {
    const int64_t units = std::min(end - at, shares - at % shares);
    const LoraRecord* records = plan.runs()[block.first_run + at / shares].records;
    int64_t elements = 0;
    const T* next = nullptr;
    for (const LoraRecord& record : std::span(records, parts)) {
      if (record.rank == 0) continue;
      elements += record.rank * weight.inputs;
      next = static_cast<const T*>(record.a) + record.rank * weight.inputs;
    }
    const int64_t unit = CeilDiv(2 * elements, shares);
    queue.Add(next + at % shares * unit, units * unit * sizeof(T));
    at += units;
  }
}

// sums[block's rows, kStrip] = x W^T + t B^T + bias
template <typename T>
void SumStrip(const LinearPlan& plan, const LinearPlan::Block& block, const PackedWeight& weight,
              const PreparedInputs& prepared, const Strip& strip, const float* bias,
              FetchQueue& queue, float* sums) {
  const int64_t parts = std::ssize(weight.part_outputs);
  const PackedMatrix& matrix = weight.matrices[block.expert * parts + strip.part];
  const int64_t panels = CeilDiv(strip.width, kPanel);
  if (weight.coding == Coding::kFloat) {
    const std::byte* w = matrix.panels + strip.column / kPanel * matrix.panel_bytes;
    MultiplyPanels<T>({.x = plan.x() + block.first,
                       .rows = block.count,
                       .depth = weight.inputs,
                       .w = reinterpret_cast<const T*>(w),
                       .panels = panels,
                       .panel_stride = weight.inputs * kPanel,
                       .upcoming = UpcomingWeights(w, matrix.panel_bytes, block.count),
                       .queue = &queue,
                       .sums = sums,
                       .sums_stride = kStrip});
  } else {
    MultiplyQuantized(weight.coding, matrix, strip.column / kPanel, panels,
                      std::span(prepared.rows(block, strip.part), block.count), sums, kStrip,
                      queue);
  }
  for (int64_t index = block.first_run; index < block.end_run; ++index) {
    const LinearPlan::Run& run = plan.runs()[index];
    int64_t t_offset = ShrunkOffset(run.records, strip.part);
    for (const LoraRecord* record = &run.records[strip.part]; record; record = record->next) {
      Expand<T>(plan.shrunk() + run.first, t_offset, run.count, *record, strip,
                sums + (run.first - block.first) * kStrip);
      t_offset += record->rank;
    }
  }
  if (bias) ScaleAndAdd(nullptr, bias, 1, strip.merged_column, strip.width, block.count, sums);
}

// Applies the rest of the epilogue to one row of a strip. Only gated activations have a `gate`.
HWY_INLINE void WriteRow(const float* sums, const float* gate, const LinearOutput& output,
                         int64_t row, const Strip& strip) {
  const Vector scale = Splat(output.scale * (output.row_scale ? output.row_scale[row] : 1.0f));
  const float* residual = output.residual ? output.residual[row] + strip.merged_column : nullptr;
  float* out = output.out[row] + strip.merged_column;
  const Activation activation = output.activation;
  ForEachVector(strip.width, [&](int64_t i, int64_t count) HWY_ATTR __attribute__((always_inline)) {
    Vector value = LoadFloats(sums + i);
    if (gate != nullptr) {
      value = Gated(activation, LoadFloats(gate + i, count), value);
    } else if (activation == Activation::kSigmoid) {
      value = Sigmoid(value);
    }
    value = hn::Mul(value, scale);
    if (residual != nullptr) value = hn::Add(value, LoadFloats(residual + i, count));
    StoreFloats(value, out + i, count);
  });
}

template <typename T>
void TypedLinear(const LinearPlan& plan, const PackedWeight& weight, PreparedInputs& prepared,
                 const LinearOutput& output, ThreadPool& pool) {
  const int64_t to_prepare = weight.coding == Coding::kFloat ? 0 : std::ssize(plan.blocks());
  pool.For(to_prepare + std::ssize(plan.runs()), [&](int64_t item) HWY_ATTR {
    if (item < to_prepare) return prepared.Fill(plan.blocks()[item]);
    ShrinkRun<T>(plan, item - to_prepare, std::ssize(weight.part_outputs), weight.inputs);
  });

  // A merged gate and up are interleaved strip by strip, so neither is ever written out.
  const bool merged_gate = IsGated(output.activation) && !output.gate;
  int64_t strips = 0, all_outputs = 0;
  for (const int64_t outputs : weight.part_outputs) {
    strips += CeilDiv(outputs, kStrip);
    all_outputs += outputs;
  }
  if (merged_gate) strips /= 2;
  const bool dense = weight.matrices.size() == weight.part_outputs.size();
  const bool strips_finish_columns = plan.blocks().size() == 1;

  pool.For(std::ssize(plan.blocks()) * strips, [&](int64_t item) HWY_ATTR {
    const LinearPlan::Block& block = plan.blocks()[item / strips];
    const Strip strip = FindStrip(weight.part_outputs, item % strips);
    // The output's rows lie far apart, and often in another core's cache.
    for (int64_t i = 0; i < block.count; ++i) {
      const float* out = output.out[plan.out_row(block.first + i)] + strip.merged_column;
      for (int64_t line = 0; line < kStrip; line += 64 / sizeof(float)) hwy::Prefetch(out + line);
    }
    HWY_ALIGN float sums[kBlockRows * kStrip];
    HWY_ALIGN float gates[kBlockRows * kStrip];
    const Strip up = merged_gate ? FindStrip(weight.part_outputs, strips + item % strips) : strip;
    FetchQueue queue;
    if (block.count > kTileRows && block.first_run < block.end_run) {
      QueueB<T>(plan, block, strip, queue);
      if (merged_gate) QueueB<T>(plan, block, up, queue);
      if (dense) QueueNextA<T>(plan, block, weight, item % strips, strips, queue);
    }
    const float* bias = output.bias ? output.bias + block.expert * all_outputs : nullptr;
    if (merged_gate) SumStrip<T>(plan, block, weight, prepared, strip, bias, queue, gates);
    SumStrip<T>(plan, block, weight, prepared, up, bias, queue, sums);
    for (int64_t i = 0; i < block.count; ++i) {
      const int64_t row = plan.out_row(block.first + i);
      const float* gate = output.gate ? output.gate[row] + strip.merged_column : nullptr;
      WriteRow(sums + i * kStrip, merged_gate ? gates + i * kStrip : gate, output, row, strip);
    }
    if (output.columns_done != nullptr && strips_finish_columns) {
      (*output.columns_done)(strip.merged_column, strip.merged_column + strip.width);
    }
  });
  if (output.columns_done != nullptr && !strips_finish_columns) {
    (*output.columns_done)(0, output.out.width);
  }
}

void Linear(const LinearPlan& plan, const PackedWeight& weight, PreparedInputs& prepared,
            const LinearOutput& output, ThreadPool& pool) {
  WithElementType(weight.dtype, [&]<typename T>(T) HWY_ATTR {
    TypedLinear<T>(plan, weight, prepared, output, pool);
  });
}

// The table is packed as a head is, so that a tied model holds it once.
void EmbedToken(const PackedWeight& table, int64_t token, const LoraRecord* record, float scale,
                float* out) {
  WithElementType(table.dtype, [&]<typename T>(T) HWY_ATTR {
    const int64_t width = table.inputs;
    if (table.coding == Coding::kFloat) {
      const T* values =
          reinterpret_cast<const T*>(table.matrices[0].panels) + PanelIndex<T>(token, width);
      for (int64_t i = 0; i < width; ++i) out[i] = hwy::ConvertScalarTo<float>(values[i * kPanel]);
    } else {
      DequantizeOutput(table.coding, table.matrices[0], token, out);
    }
    std::vector<float> t;
    for (const LoraRecord* part = record; part; part = part->next) {
      const T* a = static_cast<const T*>(part->a) + token * part->rank;
      for (int64_t j = 0; j < part->rank; ++j) {
        t.push_back(part->strength * part->scale * hwy::ConvertScalarTo<float>(a[j]));
      }
    }
    const float* t_row = t.data();
    for (int64_t column = 0; column < width; column += kStrip) {
      const Strip strip{.column = column, .width = std::min(kStrip, width - column)};
      HWY_ALIGN float sums[kStrip] = {};
      std::copy_n(out + column, strip.width, sums);
      int64_t t_offset = 0;
      for (const LoraRecord* part = record; part; part = part->next) {
        Expand<T>(&t_row, t_offset, 1, *part, strip, sums);
        t_offset += part->rank;
      }
      for (int64_t i = 0; i < strip.width; ++i) out[column + i] = scale * sums[i];
    }
  });
}

}  // namespace loraplex::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace loraplex::cpu {

HWY_EXPORT(Linear);
HWY_EXPORT(EmbedToken);

void Linear(const LinearPlan& plan, const PackedWeight& weight, PreparedInputs& prepared,
            const LinearOutput& output, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(Linear)(plan, weight, prepared, output, pool);
}

void EmbedToken(const PackedWeight& table, int64_t token, const LoraRecord* record, float scale,
                float* out) {
  HWY_DYNAMIC_DISPATCH(EmbedToken)(table, token, record, scale, out);
}

}  // namespace loraplex::cpu
#endif
