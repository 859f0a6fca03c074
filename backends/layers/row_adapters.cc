#include "backends/layers/row_adapters.h"

#include <utility>

namespace loraplex {

RowAdapters::RowAdapters(std::span<const Adapter* const> adapters, std::vector<int32_t> of_rows,
                         bool long_runs, Scratch& scratch,
                         std::span<const DeviceTable> device_tables)
    : adapters_(adapters), device_tables_(device_tables), long_runs_(long_runs) {
  if (adapters.empty()) return;
  of_rows_ = std::move(of_rows);
  indices_ = scratch.Upload(of_rows_);
  for (int32_t row = 0; row < std::ssize(of_rows_); ++row) {
    if (of_rows_[row] < 0) continue;
    if (row == 0 || of_rows_[row] != of_rows_[row - 1]) {
      segments_.push_back({.first_row = row, .adapter = of_rows_[row]});
    }
    ++segments_.back().num_rows;
  }
}

RowAdapters RowAdapters::OfGraph(std::span<const DeviceTable> device_tables, at::Tensor indices) {
  RowAdapters map;
  map.device_tables_ = device_tables;
  map.indices_ = std::move(indices);
  return map;
}

RowAdapters RowAdapters::Select(std::span<const int32_t> rows, Scratch& scratch) const {
  if (adapters_.empty()) return {};
  std::vector<int32_t> selected;
  selected.reserve(rows.size());
  for (const int32_t row : rows) selected.push_back(of_rows_[row]);
  return {adapters_, std::move(selected), /*long_runs=*/false, scratch, device_tables_};
}

}  // namespace loraplex
