#include "backends/gpu/step_tables.h"

#include <algorithm>

#include "backends/kernels/cuda/torch/staging.h"

namespace loraplex {

StepTables::StepTables(const Gpu& gpu, const DeviceAdapters& on_device, const AdapterSites& sites,
                       std::span<const Adapter* const> adapters)
    : sites_(sites.sites().size()) {
  for (const Adapter* adapter : adapters) {
    const DeviceRecords* records = on_device.RecordsOf(adapter);
    if (records == nullptr) {
      const Adapter mix = adapter->WithAllRecords();
      records = &of_mixes_.emplace_back(mix, sites, UploadRecords(gpu, mix.records()));
    }
    columns_.push_back(records);
  }
}

std::vector<const LoraRecord*> StepTables::Entries(size_t columns) const {
  std::vector<const LoraRecord*> entries(sites_ * columns);
  for (size_t column = 0; column < columns_.size(); ++column) {
    for (size_t site = 0; site < sites_; ++site) {
      entries[site * columns + column] = columns_[column]->first[site];
    }
  }
  return entries;
}

std::span<const DeviceTable> StepTables::Over(const at::Tensor& entries) {
  if (columns_.empty()) return {};
  const auto* const first = static_cast<const LoraRecord**>(entries.data_ptr());
  const size_t columns = entries.nbytes() / sizeof(void*) / sites_;
  tables_.assign(sites_, {});
  for (const DeviceRecords* records : columns_) {
    for (size_t site = 0; site < sites_; ++site) {
      if (records->first[site] == nullptr) continue;
      tables_[site] = {first + site * columns,
                       std::max(tables_[site].max_rank, records->ranks[site])};
    }
  }
  return tables_;
}

}  // namespace loraplex
