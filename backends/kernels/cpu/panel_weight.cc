#include "backends/kernels/cpu/panel_weight.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/kernels/cpu/packing.h"

namespace loraplex::cpu {
namespace {

Coding CodingOf(const Matrix& matrix) {
  if (!matrix.quantized()) return Coding::kFloat;
  if (matrix.input.enabled) return Coding::kInt8Pairs;
  if (matrix.float4) return Coding::kFloat4;
  if (matrix.values.scalar_type() == at::kByte) return Coding::kUInt4;
  return matrix.values.scalar_type() == at::kChar ? Coding::kInt8 : Coding::kFloat8;
}

// Returns the bytes that a panel's codes take for one input.
int64_t RowBytes(Coding coding) {
  return PanelColumns() / (coding == Coding::kUInt4 || coding == Coding::kFloat4 ? 2 : 1);
}

const uint8_t* BytesOf(const at::Tensor& tensor) {
  return static_cast<const uint8_t*>(tensor.const_data_ptr());
}

// Sorts the inputs by group, so that each group's scale is applied once.
InputForm FormOf(const Matrix& matrix) {
  const auto inputs = static_cast<int32_t>(matrix.values.size(1));
  InputForm form{.group_ends = {inputs},
                 .static_scale = matrix.input.static_scale,
                 .static_zero = matrix.input.static_zero};
  if (matrix.input.smooth.defined()) {
    const float* smooth = matrix.input.smooth.data_ptr<float>();
    form.smooth.assign(smooth, smooth + inputs);
  }
  if (!matrix.groups.defined()) return form;

  const std::span<const int32_t> groups(matrix.groups.data_ptr<int32_t>(), inputs);
  form.group_ends.assign(matrix.scales.size(1), 0);
  for (const int32_t group : groups) ++form.group_ends.at(group);
  std::partial_sum(form.group_ends.begin(), form.group_ends.end(), form.group_ends.begin());
  if (!std::ranges::is_sorted(groups)) {
    form.order.resize(inputs);
    std::iota(form.order.begin(), form.order.end(), 0);
    std::ranges::stable_sort(form.order, {}, [&](int32_t input) { return groups[input]; });
  }
  return form;
}

int64_t QuantizedPanelBytes(Coding coding, const Matrix& matrix) {
  const int64_t columns = PanelColumns();
  const int64_t inputs = matrix.values.size(1);
  const int64_t scale_bytes = columns * matrix.scales.element_size();
  if (coding == Coding::kInt8Pairs) return scale_bytes + 2 * columns * CeilDiv(inputs, 2);
  const int64_t row_bytes = RowBytes(coding);
  return matrix.scales.size(1) * (scale_bytes + row_bytes) + inputs * row_bytes;
}

// Writes one output of the matrix as column `column` of a panel.
void PackQuantizedOutput(Coding coding, const Matrix& matrix, const InputForm& form, int64_t output,
                         int64_t column, uint8_t* panel) {
  const int64_t columns = PanelColumns();
  const int64_t groups = std::ssize(form.group_ends);
  const int64_t scale_bytes = matrix.scales.element_size();
  const uint8_t* scales = BytesOf(matrix.scales) + output * groups * scale_bytes;
  const uint8_t* zeros = matrix.zeros.defined() ? BytesOf(matrix.zeros) + output * groups : nullptr;
  const uint8_t* codes = BytesOf(matrix.values) + output * matrix.values.size(1);
  const int64_t row_bytes = RowBytes(coding);
  const int64_t bit = coding == Coding::kFloat4 ? Float4Bit(column, columns / 2)
                                                : column % row_bytes * 8 + column / row_bytes * 4;
  const int64_t byte = bit / 8, shift = bit % 8;
  const auto put_row = [&](uint8_t code) {
    panel[byte] |= code << shift;
    panel += row_bytes;
  };

  for (int64_t group = 0, depth = 0; group < groups; ++group) {
    std::memcpy(panel + column * scale_bytes, scales + group * scale_bytes, scale_bytes);
    panel += columns * scale_bytes;
    const int64_t end = form.group_ends[group];
    if (coding == Coding::kInt8Pairs) {
      for (; depth < end; ++depth)
        panel[(depth / 2 * columns + column) * 2 + depth % 2] = codes[depth];
      return;
    }
    put_row(zeros == nullptr ? 0 : zeros[group]);
    for (; depth < end; ++depth) put_row(codes[form.order.empty() ? depth : form.order[depth]]);
  }
}

}  // namespace

DType RawType(at::ScalarType dtype) {
  if (dtype == at::kFloat) return DType::kFloat32;
  return dtype == at::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

PanelWeight::PanelWeight(std::span<const Matrix> matrices, int64_t parts, at::ScalarType dtype,
                         absl::FunctionRef<std::shared_ptr<std::byte>(int64_t)> allocate,
                         ThreadPool& pool)
    : Weight(matrices, parts), dtype_(RawType(dtype)), coding_(CodingOf(matrices[0])) {
  const int64_t columns = PanelColumns();
  const int64_t inputs = shape().inputs;
  for (const Matrix& matrix : matrices) {
    PackedMatrix& packed = matrices_.emplace_back();
    if (coding_ == Coding::kFloat) {
      packed.panel_bytes = PackedBytes(dtype_, columns, inputs);
    } else {
      InputForm form = FormOf(matrix);
      if (forms_.empty() || forms_.back() != form) forms_.push_back(std::move(form));
      packed = {.panel_bytes = QuantizedPanelBytes(coding_, matrix),
                .scale_type = RawType(matrix.scales.scalar_type()),
                .form = &forms_.back()};
    }
    bytes_ += CeilDiv(matrix.values.size(0), columns) * packed.panel_bytes;
  }

  storage_ = allocate(bytes_);
  std::byte* panels = storage_.get();
  for (size_t index = 0; index < matrices.size(); ++index) {
    const Matrix& matrix = matrices[index];
    PackedMatrix& packed = matrices_[index];
    const int64_t outputs = matrix.values.size(0);
    pool.For(CeilDiv(outputs, columns), [&](int64_t i) {
      const int64_t width = std::min(columns, outputs - i * columns);
      std::byte* panel = panels + i * packed.panel_bytes;
      if (coding_ == Coding::kFloat) {
        return Pack(dtype_, BytesOf(matrix.values) + i * packed.panel_bytes, width, inputs, panel);
      }
      for (int64_t column = 0; column < width; ++column) {
        PackQuantizedOutput(coding_, matrix, *packed.form, i * columns + column, column,
                            reinterpret_cast<uint8_t*>(panel));
      }
    });
    packed.panels = panels;
    panels += CeilDiv(outputs, columns) * packed.panel_bytes;
  }
}

PackedWeight PanelWeight::Raw(const Weight& weight) {
  const auto& self = static_cast<const PanelWeight&>(weight);
  return {self.dtype_, self.coding_, self.shape().inputs, self.shape().part_outputs,
          self.matrices_};
}

}  // namespace loraplex::cpu
