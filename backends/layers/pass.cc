#include "backends/layers/pass.h"

#include <numeric>
#include <utility>

#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"

namespace loraplex {

at::Tensor Scratch::Take(at::IntArrayRef sizes) {
  return Take(sizes, activations_.dtype().toScalarType());
}

at::Tensor Scratch::Take(at::IntArrayRef sizes, at::ScalarType dtype) {
  if (taken_ == stack_.size()) stack_.emplace_back();
  std::vector<at::Tensor>& place = stack_[taken_++];
  for (at::Tensor& tensor : place) {
    if (tensor.scalar_type() != dtype) continue;
    if (tensor.sizes() == sizes) return tensor;
    // Resizing keeps the memory if it is enough, and would otherwise copy the contents.
    const size_t bytes = c10::multiply_integers(sizes) * tensor.element_size();
    if (bytes <= tensor.storage().nbytes()) return tensor.resize_(sizes);
    return tensor = at::empty(sizes, tensor.options());
  }
  return place.emplace_back(at::empty(sizes, activations_.dtype(dtype)));
}

at::Tensor Scratch::Upload(std::span<const int32_t> values) {
  const int64_t size = std::ssize(values);
  return Take({size}, at::kInt)
      .copy_(at::from_blob(const_cast<int32_t*>(values.data()), {size}, at::kInt),
             /*non_blocking=*/true);
}

void ExpertUse::Add(const at::Tensor& picks, int64_t experts) {
  picks_.push_back(picks.add(experts_).flatten());
  experts_ += experts;
}

at::Tensor ExpertUse::Mean() const {
  if (picks_.empty()) return {};
  const at::Tensor all = at::cat(picks_).to(at::kLong);
  return all.new_zeros({experts_}, at::kFloat).index_fill_(0, all, 1).sum().div(std::ssize(picks_));
}

void Pass::AssignAdapters(std::vector<int32_t> of_rows) {
  row_adapters = std::move(of_rows);
  indices = scratch.Upload(row_adapters);
  segments.clear();
  for (int32_t row = 0; row < std::ssize(row_adapters); ++row) {
    if (row_adapters[row] < 0) continue;
    if (row == 0 || row_adapters[row] != row_adapters[row - 1]) {
      segments.push_back({.first_row = row, .adapter = row_adapters[row]});
    }
    ++segments.back().num_rows;
  }
}

Pass Pass::Select(std::span<const int32_t> rows) const {
  Pass selected{kernels, scratch, adapters, expert_use, /*long_runs=*/false, peaks, device_tables};
  if (adapters.empty()) return selected;
  std::vector<int32_t> of_rows;
  of_rows.reserve(rows.size());
  for (const int32_t row : rows) of_rows.push_back(row_adapters[row]);
  selected.AssignAdapters(std::move(of_rows));
  return selected;
}

Pass Pass::Narrow(Range rows) const {
  std::vector<int32_t> all(rows.size());
  std::iota(all.begin(), all.end(), rows.begin);
  return Select(all);
}

// The whole is the same tensor object: that costs nothing, and PackLora can tell that it is shared.
at::Tensor Rows(const at::Tensor& matrix, Range range) {
  if (!matrix.defined() || range.size() == matrix.size(0)) return matrix;
  return matrix.slice(0, range.begin, range.end);
}

at::Tensor Columns(const at::Tensor& matrix, Range range) {
  if (!matrix.defined() || range.size() == matrix.size(1)) return matrix;
  return matrix.slice(1, range.begin, range.end);
}

}  // namespace loraplex
